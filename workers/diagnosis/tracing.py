"""Records a replay call by call: which module and line each op belongs to, and what it made."""

import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

from ..runtime.module_state import hookable
from ..runtime.tensors import floats_in, is_finite, sample, tensors_in
from ..schema.vocabulary import Phase
from ..tap.ops import seeing_calls
from .origins import FOREIGN, Origin, OriginTracker, Site
from .replay import Observer
from .source_lines import is_model_code, model_line

_GIVING_AN_ADDRESS = ("data_ptr", "numpy", "__dlpack__")


@dataclass
class TracedCall:
    site: Site
    key: tuple[Any, ...]  # the same for the same call in a pass of another precision
    inputs: list[tuple[int, torch.dtype]]  # the call that made each input, or -1, and its dtype
    dtype: torch.dtype | None = None
    values: Tensor | None = None  # a sample of the output
    is_view: bool = False  # of an input, so it rounded nothing
    finished: bool = False
    parents: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.parents = [index for index, _ in self.inputs if index >= 0]


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _line_in_backward() -> str:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "apply":
        if is_model_code(frame):
            return model_line(frame)
        frame = frame.f_back
    return ""


def _custom_nodes(loss: Tensor) -> Iterator[Any]:
    seen, waiting = {None}, [loss.grad_fn]
    while waiting:
        node: Any = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if isinstance(node, BackwardCFunction):
                yield node


class Trace(Observer):
    def __init__(self, follow_origins: bool = True, loud: bool = False, to_the_end: bool = True) -> None:
        """`loud` looks only for what is not finite. Without `to_the_end`, such a loss ends the replay."""
        self.calls: list[TracedCall] = []
        self.tracker = OriginTracker(self._locate, finds_underflows=not loud)
        self.loss_origin: Origin | None = None
        self.gradient_origin: Origin | None = None
        self.phase = Phase.FORWARD
        self._follow_origins, self._to_the_end = follow_origins, to_the_end
        self._modules: list[str] = []
        self._seen: Counter[tuple[str, ...]] = Counter()
        self._made_by = WeakIdKeyDictionary()
        self._last_nodes: list[int] = []  # autograd's node counter after each call

    def _see(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "size", "dim", "numel", "is_floating_point", "__hash__"):
            return func(*args, **kwargs)
        place = (self._modules[-1] if self._modules else "", name.strip("_"), model_line(sys._getframe()))
        self._seen[place] += 1
        given = list(tensors_in((args, kwargs)))
        inputs = [(self._made_by.get(tensor, -1), tensor.dtype) for tensor in given]
        call = TracedCall(
            Site(*place, call=len(self.calls), in_loss=not self._modules), (*place, self._seen[place]), inputs
        )
        self.calls.append(call)
        if name in _GIVING_AN_ADDRESS and self._follow_origins:
            self.tracker.hand_over(given)
        try:
            result = func(*args, **kwargs)
        finally:
            self._last_nodes.append(torch.autograd._get_sequence_nr())
        call.finished = True
        outputs = given[:1] if name == "__setitem__" else list(tensors_in(result))
        for output in outputs:
            self._made_by[output] = call.site.call
        if outputs:
            call.dtype = outputs[0].dtype
            call.is_view = outputs[0]._is_view() and any(outputs[0]._base is _base(t) for t in given)
        if "empty" not in name and floats_in(outputs[:1]):
            with self.tracker.looking_away():
                call.values = sample(outputs[0])
        return result

    def _locate(self, kernel: str) -> Site:
        if self.phase == Phase.FORWARD:
            return self.calls[-1].site if self.calls else Site(op=kernel)
        node = torch._C._current_autograd_node()
        index = len(self.calls) if node is None else bisect_right(self._last_nodes, node._sequence_nr())
        site = self.calls[index].site if index < len(self.calls) else Site(op=kernel)
        if isinstance(node, BackwardCFunction):  # a custom function's backward has lines of its own
            site = replace(site, op=kernel.strip("_"), source=_line_in_backward() or site.source)
        return replace(site, phase=Phase.BACKWARD)

    @contextmanager
    def forward(self, model: nn.Module) -> Iterator[None]:
        self.phase = Phase.FORWARD
        with ExitStack() as stack:
            for name, module in hookable(model.named_modules()):
                enter = lambda *_, name=name: self._modules.append(name)  # noqa: E731
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            if self._follow_origins:
                stack.enter_context(self.tracker.tracking())
            with seeing_calls(self._see):
                yield

    def _leave(self, *_: Any) -> None:
        self._modules.pop()

    @contextmanager
    def backward(self) -> Iterator[None]:
        self.phase = Phase.BACKWARD
        with ExitStack() as stack:
            if self._follow_origins:
                stack.enter_context(self.tracker.tracking())
            yield

    def wants_backward(self, loss: Tensor) -> bool:
        self.tracker.settle()
        origin = self.tracker.origin_of(loss)
        self.loss_origin = self.loss_origin or origin
        for node in _custom_nodes(loss) if self._follow_origins else ():
            spoiled: list[Tensor] = []  # before a kernel overwrites any
            node.register_prehook(partial(self._before_a_custom_backward, spoiled))
            node.register_hook(partial(self._after_a_custom_backward, spoiled))
        return self._to_the_end or origin is None

    def _before_a_custom_backward(self, spoiled: list[Tensor], given: Any) -> None:
        with self.tracker.looking_away():
            spoiled[:] = [gradient for gradient in floats_in(given) if not is_finite(gradient)]

    def _after_a_custom_backward(self, spoiled: list[Tensor], made: Any, given: Any) -> None:
        with self.tracker.looking_away():
            for gradient in floats_in(made):
                if not is_finite(gradient) and not self.tracker.origin_of(gradient):
                    self.tracker.written_unseen(gradient, self._locate(FOREIGN), spoiled)

    def saw_gradients(self, gradients: list[Tensor]) -> None:
        origins = filter(None, map(self.tracker.origin_of, gradients))
        self.gradient_origin = min(origins, key=lambda origin: origin.order, default=None)

    def ancestors(self, index: int, depth: int) -> list[TracedCall]:
        """The calls that fed into one, nearest first."""
        found, level = {index: self.calls[index]}, [index]
        for _ in range(depth):
            level = list(dict.fromkeys(p for i in level for p in self.calls[i].parents if p not in found))
            found |= {parent: self.calls[parent] for parent in level}
        return list(found.values())
