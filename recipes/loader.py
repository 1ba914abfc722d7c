"""Loads a recipe, ours or a user's, and gives its functions one shape."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..errors import InputError, suggestion
from . import catalog
from .config import Config

REQUIRED = ("build", "batches", "loss")
_PROMISED = ("future", "padding", "packing", "rows")
_HALF = (torch.float16, torch.bfloat16)
_COMMAND_LINE_PARSERS = ("argparse", "optparse", "click", "absl", "fire", "tyro")


class Recipe:
    def __init__(self, name: str, config: Config, source: Any = None) -> None:
        """`source` has the recipe's functions, where they are not to be imported by `name`."""
        self.name = name
        self.config = config
        self._source = source or import_recipe(name)
        _leave_16_bit_default()
        missing = [f"{function}()" for function in REQUIRED if not self.defines(function)]
        if missing:
            raise InputError(f"{name}: a recipe must define {' and '.join(missing)}. See `orchestrate init`.")
        self._parameters: dict[str, Any] = {}
        self.built_narrow: dict[str, torch.dtype] = {}  # the trainable weights that build() gave in 16 bits
        self.unused_scheduler = ""  # what scheduler() did, where it made no schedule of an optimizer
        self.losses = 1  # or one for each optimizer, once `optimizers` has found several with their own

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Gives an error that a script's habit causes in a recipe its cause, and the way out."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if advice := _advice(error):
                raise RuntimeError(advice).with_traceback(error.__traceback__) from None
            raise

    def defines(self, function: str) -> bool:
        return callable(getattr(self._source, function, None))

    def takes(self, function: str, argument: str) -> bool:
        return self.defines(function) and argument in self._parameters_of(function)

    def _parameters_of(self, function: str) -> Mapping[str, inspect.Parameter]:
        if function not in self._parameters:
            self._parameters[function] = inspect.signature(getattr(self._source, function)).parameters
        return self._parameters[function]

    def _call(self, function: str, *arguments: Any, **offered: Any) -> Any:
        """Passes `config` and the offered arguments by name, wherever the function lists them."""
        target: Callable[..., Any] = getattr(self._source, function)
        offered["config"] = self.config
        named = {key: value for key, value in offered.items() if self.takes(function, key)}
        others = [
            parameter
            for key, parameter in self._parameters[function].items()
            if key not in named and parameter.kind is not parameter.VAR_KEYWORD
        ]
        with self.explaining():
            if all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in others):
                return target(**{p.name: value for p, value in zip(others, arguments, strict=False)}, **named)
            return target(*arguments, **named)

    def build(self) -> nn.Module:
        """The model with every 16-bit tensor widened to fp32, as the precision mode decides their dtype."""
        model = self._call("build")
        _leave_16_bit_default()
        if not isinstance(model, nn.Module):
            raise TypeError(f"build() returned {type(model).__name__}, not an nn.Module")
        self.built_narrow = {
            name: parameter.dtype
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and parameter.dtype in _HALF
        }
        _widen(model)
        return model

    def batches(self) -> Iterable[Any]:
        batches = self._call("batches")
        is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        if not is_iterable or isinstance(batches, Mapping):
            got = "None" if batches is None else f"a {type(batches).__name__}"
            raise InputError(
                f"{self.name}: batches() returned {got}, not an iterable of batches. "
                "Return a DataLoader or a list of batches, or yield each batch."
            )
        return batches

    def loss(self, model: nn.Module, batch: Any, optimizer: int | None = None) -> torch.Tensor:
        """That optimizer's loss, where each has its own; by default the sum of all."""
        if optimizer is None and self.losses > 1:
            return torch.stack([self.loss(model, batch, index).float() for index in range(self.losses)]).sum()
        loss = self._call("loss", model, batch, optimizer_idx=optimizer or 0)
        if isinstance(loss, list | tuple):
            raise TypeError(
                f"loss() must return a scalar tensor, not {type(loss).__name__}. To give each of several "
                "optimizers its own loss, define loss(model, batch, optimizer_idx)"
            )
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise TypeError(f"loss() must return a scalar tensor, not {got}")
        return loss.reshape(())

    def weight(self, batch: Any) -> float | None:
        return float(self._call("weight", batch)) if self.defines("weight") else None

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        found = self._call("blocks", model) if self.defines("blocks") else _list_members(model)
        return list(dict.fromkeys(found))

    def optimizer(self, model: nn.Module) -> Any:
        if not self.defines("optimizer"):
            return None
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return self._call("optimizer", trained, model=model)

    def optimizers(self, model: nn.Module) -> list[Optimizer]:
        """Empty where the recipe leaves the choice to us."""
        made = self.optimizer(model)
        if made is None:
            return []
        optimizers = list(made) if isinstance(made, list | tuple) else [made]
        for optimizer in optimizers:
            if not hasattr(optimizer, "param_groups"):
                raise InputError(
                    f"{self.name}: optimizer() must return an optimizer or a list of them, but gave a "
                    f"{type(optimizer).__name__}. A scheduler belongs in scheduler(optimizer)."
                )
            closure = inspect.signature(optimizer.step).parameters.get("closure")
            if closure and closure.default is closure.empty:
                raise needs_a_closure(optimizer)
        self.losses = len(optimizers) if optimizers and self.takes("loss", "optimizer_idx") else 1
        return optimizers

    @property
    def has_scheduler(self) -> bool:
        """Whether there is a scheduler() that could be handed an optimizer."""
        return self.defines("scheduler") and bool(self._parameters_of("scheduler").keys() - {"config"})

    def schedulers(self, optimizers: list[Optimizer]) -> list[Any]:
        """A recipe may have another use for the name, as for a diffusion model's noise. Its result tells."""
        if not self.has_scheduler:
            return []
        is_declared = self.takes("scheduler", "optimizer")
        try:
            made = [self._call("scheduler", one, optimizer_idx=index) for index, one in enumerate(optimizers)]
        except Exception as error:
            if is_declared:
                raise
            self.unused_scheduler = f"raised {type(error).__name__}: {error}"
            return []
        schedulers = [scheduler for scheduler in made if scheduler is not None]
        for scheduler in schedulers:
            if _steps_unaided(scheduler):
                continue
            gave = f"gave a {type(scheduler).__name__}, which has no step() without arguments"
            if is_declared or isinstance(scheduler, LRScheduler):
                raise InputError(
                    f"{self.name}: scheduler() {gave}. "
                    "Return one that is stepped after each update, such as LambdaLR."
                )
            self.unused_scheduler = gave
            return []
        return schedulers

    def validation(self) -> Iterable[Any] | None:
        return self._call("validation") if self.defines("validation") else None

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, tuple[float, float]]:
        """Each task metric of one held-out batch, as a total and the count to divide it by."""
        return self._call("evaluate", model, batch) if self.defines("evaluate") else {}

    def data_source(self) -> str | None:
        """A few words on what the recipe trains on, such as whether it is generated."""
        return self._call("data_source") if self.defines("data_source") else None

    def notes(self) -> list[str]:
        """What a built-in recipe chose and read, such as the columns of its data, for the user to check."""
        made_by_us = catalog.is_ours(self.name) or catalog.is_script(self.name)
        return self._call("notes") if made_by_us and self.defines("notes") else []

    def promises(self) -> dict[str, str | bool]:
        """For a kind of leak, the tensor of the batch that says what is kept apart, or False for nothing."""
        promised = self._call("promises") if self.defines("promises") else {}
        is_valid = isinstance(promised, dict) and promised.keys() <= set(_PROMISED)
        if not is_valid or not all(isinstance(name, str) or name is False for name in promised.values()):
            raise InputError(
                f"{self.name}: promises() must give, for some of {', '.join(_PROMISED)}, the name of a "
                f"tensor of the batch, or False. It gave {promised!r:.80}."
            )
        return promised

    def accepted(self) -> dict[str, str]:
        """The kinds of finding that a built-in recipe's model has by design, each with the reason."""
        return self._call("accepted") if catalog.is_ours(self.name) and self.defines("accepted") else {}

    @property
    def has_changed_its_defaults(self) -> bool:
        return catalog.is_ours(self.name) and self.defines("settings_of")

    def settings_of(self, weights: list[str]) -> dict[str, Any]:
        """The `model.*` keys with which such a recipe builds a stored model again."""
        return self._call("settings_of", weights)

    def saved_dtype(self) -> str | None:
        """The 16-bit dtype in which `from_pretrained` would load a built-in recipe's model, if it would."""
        is_known = catalog.is_ours(self.name) and self.defines("saved_dtype")
        return self._call("saved_dtype") if is_known else None

    def parts(self, batch: Any, pieces: int) -> list[Any] | None:
        """A script's own micro-batches: a multiple of `pieces`, rank 0's first."""
        return self.script.parts(batch, pieces) if self.script else None

    @property
    def script(self) -> Any:
        """For a script, what else its recording holds: its turns, clipping, schedule and own results."""
        return self._source if catalog.is_script(self.name) else None

    def warm_up(self) -> None:
        """Fills the recipe's caches once, before its trials start."""
        if self.defines("prepare") and catalog.is_ours(self.name):
            self._call("prepare")


def needs_a_closure(optimizer: Optimizer) -> InputError:
    return InputError(
        f"{type(optimizer).__name__} needs a closure, to compute the loss again within its step. A trial "
        "runs one forward and backward pass a step, which its probes replay. Use another optimizer()."
    )


def _steps_unaided(scheduler: Any) -> bool:
    try:
        inspect.signature(scheduler.step).bind()
    except (AttributeError, TypeError):
        return False
    return True


def _leave_16_bit_default() -> None:
    if torch.get_default_dtype() in _HALF:
        torch.set_default_dtype(torch.float32)


def _widen(model: nn.Module) -> None:
    if any(tensor.dtype in _HALF for tensor in (*model.parameters(), *model.buffers())):
        model._apply(lambda tensor: tensor.float() if tensor.dtype in _HALF else tensor)
    for module in model.modules():
        for name, value in vars(module).items():
            if type(value) is torch.Tensor and value.dtype in _HALF:
                vars(module)[name] = value.float()


def _list_members(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost ModuleLists. A container has no forward, so its members stand in."""
    found = []
    for child in module.children():
        found += _callable_members(child) if isinstance(child, nn.ModuleList) else _list_members(child)
    return found


def _callable_members(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, torch.jit.ScriptModule) or type(module).forward is not nn.Module.forward:
        return [module]
    return [member for child in module.children() for member in _callable_members(child)]


def import_recipe(name: str) -> Any:
    if name in catalog.BUILT_IN:
        return importlib.import_module(f"{__package__}.{name}")
    if name.startswith(catalog.HUB_PREFIX):
        return importlib.import_module(f"{__package__}.hub").HubRecipe(name.removeprefix(catalog.HUB_PREFIX))
    source, attribute = catalog.split_object(name)
    try:
        module = _import_file(Path(source)) if catalog.is_file(name) else _import_module(source)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        cause = _advice(error) or f"{type(error).__name__}: {error}"
        raise InputError(f"{name} failed to import: {cause}{_place(error)}") from error
    if not attribute:
        return module
    if not hasattr(module, attribute):
        raise InputError(f'{source} has no "{attribute}".')
    found = getattr(module, attribute)
    return found() if isinstance(found, type) else found


def _import_module(name: str) -> Any:
    sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(f'There is no recipe "{name}". {suggestion(name, catalog.BUILT_IN)}') from None


def _import_file(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path}: no such recipe file.")
    path = path.resolve()
    sys.path.insert(0, str(path.parent))
    name = _module_name(path)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _module_name(path: Path) -> str:
    """The file's own name, by which a DataLoader's spawned workers can import it, unless that is taken."""
    name = path.stem
    if "." not in name and name not in sys.modules:
        found = importlib.util.find_spec(name)
        if found and found.origin == str(path):
            return name
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return name
    return f"_orchestrate_recipe_{name.replace('.', '_')}"


def _advice(error: BaseException) -> str | None:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SystemExit) and any(name.split(".")[0] in _COMMAND_LINE_PARSERS for name in modules):
        return (
            "The recipe parses the command line, as parse_args() does, but has none of its own. Move that "
            'under `if __name__ == "__main__":`, call parse_args([]), or read settings from `config`.'
        )
    if modules[-1:] == ["torch.cuda"] and not torch.cuda.is_available():
        return (
            'The recipe asks for a GPU, as .cuda() or device="cuda" does, and this process has none. Remove '
            "that: the model and each batch are moved for you. Make new tensors with device=x.device."
        )
    return None


def _place(error: BaseException) -> str:
    """The line of the recipe that led to the error."""
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "")
        if module.split(".")[0] not in (__name__.split(".")[0], "importlib", "contextlib"):
            return f" ({Path(frame.f_code.co_filename).name}:{line})"
    return ""
