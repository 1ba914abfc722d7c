"""Finds the model that a loop trains, and names its modules as they were before any wrapping."""

import sys
from collections.abc import Iterator
from types import FrameType

from torch import Tensor, nn

from ..diagnosis.source_lines import model_line

_WRAPPED_AS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module")


def unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel) or _is_an_engine(module):
        return unwrapped(module.module)  # type: ignore[arg-type]
    inner = next((module._modules[key] for key in _WRAPPED_AS if key in module._modules), None)
    return module if inner is None else unwrapped(inner)


def _is_an_engine(module: nn.Module) -> bool:
    engine = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ())
    return isinstance(module, engine)


def is_compiled(module: nn.Module) -> bool:
    forward = vars(module).get("forward", type(module).forward)
    wrapped = "_orig_mod" in module._modules or module._compiled_call_impl is not None
    return wrapped or hasattr(forward, "_torchdynamo_orig_callable")


def is_ddp(module: nn.Module) -> bool:
    return isinstance(module, nn.parallel.DistributedDataParallel)


def shares_buffers(module: nn.Module) -> bool:
    return is_ddp(module) and bool(module.broadcast_buffers)


def is_passage(module: nn.Module) -> bool:
    """Whether a call only leads to the real ones, as Fabric's, DeepSpeed's and Lightning's wrappers do."""
    if _is_an_engine(module):
        return True
    forward = vars(unwrapped(module)).get("forward")
    return "_forward_module" in module._modules or "Redirection" in getattr(forward, "__qualname__", "")


def members(model: nn.Module) -> dict[nn.Module, str]:
    found: dict[nn.Module, str] = {}

    def visit(module: nn.Module, name: str) -> None:
        if module in found:
            return
        found[module] = name
        for key, child in module._modules.items():
            if child is not None:
                visit(unwrapped(child), f"{name}.{key}" if name else key)

    visit(unwrapped(model), "")
    return found


class Roots:
    """The outermost modules that are trained. Several, as in a GAN, are named after their variables."""

    def __init__(self, given: nn.Module | None = None) -> None:
        self._given = given
        self.version = 0  # rises whenever the names change
        self.forget()

    def forget(self) -> None:
        self.loose: dict[str, Tensor] = {}  # trained, but in no module that is called
        self._name({} if self._given is None else {"model": unwrapped(self._given)})

    def holds(self, module: nn.Module) -> bool:
        return module in self.names

    def adopt(self, module: nn.Module) -> None:
        """Makes a module that is being called a part of the model, with whatever holds it."""
        if self._given is not None:
            self.forget()  # the model may have grown
            return
        label, root = _holder(module)
        inside = members(root)
        roots = {name: other for name, other in self._roots.items() if other not in inside}
        while label in roots:
            label += "_"
        self._name(roots | {label: root})

    def adopt_holders_of(self, parameters: list[Tensor]) -> None:
        """Where no module was seen to be called, looks for the model among the loop's variables."""
        if self._roots:
            return
        wanted = set(parameters)
        holders = [module for _, module in _variables(list(_callers())) if wanted <= set(module.parameters())]
        if holders:
            self.adopt(min(holders, key=lambda module: len(members(module))))

    def adopt_loose(self, parameters: list[Tensor]) -> None:
        """Each is named after its variable, if it has one."""
        known = {*self.parameters().values(), *self.loose.values()}
        if new := [weight for weight in parameters if weight.grad is not None and weight not in known]:
            scopes = (scope for frame in _callers() for scope in (frame.f_globals, frame.f_locals))
            variables = {id(value): name for scope in scopes for name, value in list(scope.items())}
            for weight in new:
                name, taken = variables.get(id(weight), ""), self.parameters() | self.loose
                self.loose[name if name and name not in taken else f"tensor_{len(self.loose)}"] = weight
            self.version += 1

    def _name(self, roots: dict[str, nn.Module]) -> None:
        self._roots = roots
        self.model = nn.Module()
        self.model._modules.update(roots)
        if len(roots) == 1:
            (self.model,) = roots.values()
        self.names = members(self.model)
        held = set(self.parameters().values())
        self.loose = {name: weight for name, weight in self.loose.items() if weight not in held}
        self.version += 1

    @property
    def found(self) -> bool:
        return bool(self._roots or self.loose)

    @property
    def several(self) -> bool:
        return len(self._roots) > 1

    def parameters(self) -> dict[str, Tensor]:
        found: dict[Tensor, str] = {}
        for module, name in self.names.items():
            for key, parameter in module._parameters.items():
                if parameter is not None:
                    found.setdefault(parameter, f"{name}.{key}" if name else key)
        return {name: parameter for parameter, name in found.items()}


def _callers() -> Iterator[FrameType]:
    """The frames that are neither torch's nor ours, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if model_line(frame) != model_line(frame.f_back):
            yield frame
        frame = frame.f_back


def _variables(frames: list[FrameType]) -> list[tuple[str, nn.Module]]:
    return [
        (name, unwrapped(value))
        for frame in frames
        for scope in (frame.f_locals, frame.f_globals)
        for name, value in list(scope.items())
        if issubclass(type(value), nn.Module) and name != "self"
    ]


def _holder(module: nn.Module) -> tuple[str, nn.Module]:
    """The outermost module in whose method this one is called, or else the nearest that has a variable."""
    frames = list(_callers())
    for owner in [frame.f_locals.get("self") for frame in frames]:
        if issubclass(type(owner), nn.Module) and module in members(owner):  # type: ignore[arg-type]
            module = unwrapped(owner)  # type: ignore[arg-type]
    holders = [(name, holder) for name, holder in _variables(frames) if module in members(holder)]
    return min(holders, key=lambda pair: len(members(pair[1])), default=(type(module).__name__, module))
