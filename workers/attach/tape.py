"""One forward pass of a loop, as calls that can be made again on another model and in another precision.

A call is either a whole module of the model, or one torch function outside it, as in a loss.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime import randomness
from ..runtime.tensors import HALF, map_tensors, tensors_in, widen
from ..tap.ops import unseen_calls
from ..tap.patches import Patches

HOLE = torch.empty(0, device="meta")  # stands for each tensor in a call's arguments


@dataclass(eq=False, slots=True)
class Constant:
    """A tensor that the loop brought along, such as a part of the batch."""

    value: Tensor
    needs_gradient: bool = False
    is_weight: bool = False  # of a frozen module, or one that no module holds
    computed: bool = False  # from weights, by something that was not recorded


@dataclass(eq=False, slots=True)
class Output:
    call: "Call"
    index: int
    flows: bool = True  # whether a gradient flows back through it


Source = Constant | Output | nn.Parameter


@dataclass(eq=False, slots=True)
class Call:
    order: int
    function: Callable[..., Any] | None  # None calls `module`; with both, the function is given the module
    module: nn.Module | None
    arguments: Any  # positional and named ones, with holes
    sources: list[Source]  # one for each hole
    line: str
    with_gradient: bool
    autocast: bool
    born: int  # the update in which its oldest input was made
    random: randomness.State | None = None
    widens: bool = False  # accelerate hands a model's outputs on in fp32
    dtype_from: Output | None = None  # as in `x.to(y.dtype)`
    after: list["Call"] = field(default_factory=list)  # calls whose side effects it reads
    spent: bool = False  # a backward pass went through it

    def needs(self) -> Iterator["Call"]:
        yield from self.after
        for source in (*self.sources, self.dtype_from):
            if isinstance(source, Output):
                yield source.call


def outputs_of(result: Any, depth: int = 2) -> list[Tensor]:
    """Also the tensors inside an object, such as a distribution."""
    if isinstance(result, Tensor):
        return [result]
    if isinstance(result, Mapping):
        return outputs_of(list(result.values()), depth)
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in outputs_of(item, depth)]
    if depth and hasattr(result, "__dict__") and not callable(result):
        return outputs_of(vars(result), depth - 1)
    return list(tensors_in(result))


def results_of(function: Any, args: Sequence[Any], result: Any) -> list[Tensor]:
    return [args[0]] if getattr(function, "__name__", "") == "__setitem__" else outputs_of(result)


@dataclass(frozen=True)
class Setting:
    """What a run of a tape must know of the loop that it came from."""

    names: Mapping[nn.Module, str]
    weights: Mapping[Tensor, str]
    half: torch.dtype | None  # the 16-bit format that the loop computes in
    uses_autocast: bool
    inner_autocast: bool = False  # the model turns autocast on by itself
    faithful: bool = True  # the loop's own random numbers and autocast, and not those of whoever runs it
    same_random: bool = False  # the loop's own random numbers all the same


class Tape:
    """The calls that a loss came from, in their order."""

    def __init__(self, ends: Sequence[tuple[Source, Tensor | None]]) -> None:
        """`ends` are what backward was called on, each with the gradient that it was given."""
        self._ends = ends
        found, waiting = set[Call](), [end.call for end, _ in ends if isinstance(end, Output)]
        while waiting:
            if (call := waiting.pop()) not in found:
                found.add(call)
                waiting += call.needs()
        self.calls = sorted(found, key=lambda call: call.order)
        sources = [*(source for call in self.calls for source in call.sources), *(end for end, _ in ends)]
        self.constants = list(dict.fromkeys(source for source in sources if isinstance(source, Constant)))

    @property
    def complete(self) -> bool:
        """False where a part of the loss came by a way that cannot be recorded."""
        return not any(constant.computed for constant in self.constants)

    @property
    def modules(self) -> list[nn.Module]:
        called = (call.module for call in self.calls if call.function is None)
        return list(dict.fromkeys(module for module in called if module is not None))

    @property
    def batch(self) -> list[Constant]:
        return [constant for constant in self.constants if not (constant.is_weight or constant.computed)]

    @property
    def rows(self) -> int:
        """The first dimension of the model's first input."""
        given = [source for call in self.calls if call.function is None for source in call.sources]
        values = [source.value for source in (*given, *self.batch) if isinstance(source, Constant)]
        return next((len(value) for value in values if value.dim()), 0)

    def has_rows(self, tensor: Tensor) -> bool:
        """Targets are often flattened, so that each row of the batch has several of theirs."""
        dense = tensor.layout == torch.strided and tensor.dim() and tensor.numel()
        return bool(dense and self.rows and len(tensor) % self.rows == 0)

    def take_rows(self, tensors: Sequence[Tensor], chosen: Sequence[int]) -> list[Tensor]:
        return [
            tensor.unflatten(0, (self.rows, -1))[list(chosen)].flatten(0, 1)
            if self.has_rows(tensor)
            else tensor
            for tensor in tensors
        ]

    def loss(
        self,
        model: nn.Module,
        setting: Setting,
        batch: Sequence[Tensor] | None = None,
        model_only: bool = False,
    ) -> Tensor:
        """Makes the calls again, in the precision of the surrounding autocast or of the model's weights.

        With `model_only`, a sum over the modules' outputs stands in for the loss. That still shows a fault of
        the forward pass where the loss cannot be replayed.
        """
        run = _Playback(model, setting, dict(zip(self.batch, batch, strict=True)) if batch else {})
        of_the_model = [call for call in self.calls if call.module is not None]
        with run.following_the_format():
            for call in self.calls[: self.calls.index(of_the_model[-1]) + 1] if model_only else self.calls:
                run.make(call)
        if model_only:
            outputs = [tensor for call in of_the_model for tensor in run.made[call] if tensor.requires_grad]
            return torch.stack([_projected(tensor) for tensor in outputs]).sum()
        ends = [(run.value(end).float(), gradient) for end, gradient in self._ends]
        return sum(end.mean() if gradient is None else (end * gradient).sum() for end, gradient in ends)  # type: ignore[return-value]


def _projected(tensor: Tensor) -> Tensor:
    """Not its mean, whose gradient a normalisation would cancel."""
    values = tensor.float().flatten()
    return (values * torch.arange(len(values), device=values.device).square().cos()).mean()


_CASTS = ("half", "bfloat16")
_RESHAPES = ("view", "reshape")


class _Playback:
    def __init__(self, model: nn.Module, setting: Setting, batch: dict[Constant, Tensor]) -> None:
        self.made: dict[Call, list[Tensor]] = {}
        self._model, self._setting, self._batch = model, setting, batch
        self._constants: dict[Constant, Tensor] = {}
        self._resized = any(value.shape != constant.value.shape for constant, value in batch.items())
        weights = list(model.parameters())
        self._device = weights[0].device
        ambient = torch.is_autocast_enabled(self._device.type)
        held = next((weight.dtype for weight in weights if weight.dtype in HALF), torch.float32)
        self._compute = torch.get_autocast_dtype(self._device.type) if ambient else held
        self._ambient = ambient
        # A loop may well have autocast on top of 16-bit weights, which none of our modes has.
        self._autocasts = self._compute in HALF if setting.faithful else ambient

    def following_the_format(self) -> AbstractContextManager[Any]:
        """An autocast in the model's own code takes this run's format, or stays off."""

        def follow(enter: Any, context: Any) -> Any:
            asked = context._enabled, context.fast_dtype
            if context._enabled:
                context._enabled = self._autocasts
                context.fast_dtype = self._compute if self._autocasts else context.fast_dtype
            try:
                return enter(context)
            finally:
                context._enabled, context.fast_dtype = asked

        following = Patches({"torch.autocast.__enter__": lambda enter: partial(follow, enter)})
        return following if self._setting.inner_autocast else nullcontext()

    def value(self, source: Source) -> Tensor:
        if isinstance(source, Output):
            return self.made[source.call][source.index]
        if not isinstance(source, Constant):
            return self._model.get_parameter(self._setting.weights[source])
        if source not in self._constants:
            value = self._batch.get(source, source.value)
            narrows = source.is_weight and value.is_floating_point() and not self._setting.faithful
            dtype = self._compute if value.dtype in HALF or (narrows and not self._ambient) else value.dtype
            device = self._device if value.dim() or not value.is_cpu else value.device
            # A trace should begin at the loop's first call, and not at this copy.
            with unseen_calls():
                is_placed = source in self._batch and not self._setting.faithful  # and so a copy already
                value = value.to(device, dtype, copy=not is_placed)
            self._constants[source] = value.requires_grad_() if source.needs_gradient else value
        return self._constants[source]

    def make(self, call: Call) -> None:
        values = iter([self.value(source) for source in call.sources])
        args, kwargs = map_tensors(lambda _: next(values), call.arguments)
        function: Any = call.function
        if call.module is not None:
            module = self._model.get_submodule(self._setting.names[call.module])
            function, args = (module, args) if function is None else (function, (module, *args))
        else:
            function, args, kwargs = self._adapted(call, function, args, kwargs)
        everywhere = not (self._setting.faithful or self._setting.uses_autocast)
        enabled = self._autocasts and (call.autocast or everywhere)
        with (
            self._drawing_as(call.random) if call.random else nullcontext(),
            torch.set_grad_enabled(call.with_gradient and torch.is_grad_enabled()),
            torch.autocast(self._device.type, self._compute if enabled else None, enabled),
        ):
            result = _caller_at(call.line)(function, args, kwargs)
        outputs = results_of(function, args, result)
        self.made[call] = widen(outputs) if call.widens else outputs

    @contextmanager
    def _drawing_as(self, state: randomness.State) -> Iterator[None]:
        """A call that draws nothing must not seem to have drawn."""
        state = {key: value for key, value in state.items() if key != "cuda" or self._device.type == "cuda"}
        before = randomness.capture(self._device) if self._setting.same_random else None
        if before or self._setting.faithful:
            randomness.restore(state)
        yield
        if before and randomness.same(state, randomness.capture(self._device)):
            randomness.restore(before)

    def _adapted(self, call: Call, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """Replaces what the loop's own format, device and batch size put into a call."""

        def adapted(value: Any) -> Any:
            if isinstance(value, torch.device):
                return self._device if value.type != "cpu" or not self._setting.faithful else value
            if not isinstance(value, torch.dtype):
                return value
            if call.dtype_from is not None:
                return self.value(call.dtype_from).dtype
            return self._compute if value is self._setting.half else value

        name = getattr(function, "__name__", "")
        if name in _CASTS:
            return Tensor.to, (args[0], self._compute), {}
        if name in _RESHAPES and self._resized and len(args) > 1 and not isinstance(args[1], torch.dtype):
            shape = list(args[1] if isinstance(args[1], Sequence) else args[1:])
            return function, (args[0], [-1, *shape[1:]] if shape and -1 not in shape else shape), kwargs
        return function, tuple(map(adapted, args)), {key: adapted(value) for key, value in kwargs.items()}


@cache
def _caller_at(line: str) -> Callable[[Any, Any, Any], Any]:
    """A function that makes a call from that line, so that a trace finds the loop's line and not ours."""
    file, _, number = line.rpartition(":")
    code = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
    scope = {"__builtins__": __builtins__}  # which C code needs to import, as torch 2.14's `apply` does
    return FunctionType(code.replace(co_filename=file, co_firstlineno=int(number or 0)), scope)
