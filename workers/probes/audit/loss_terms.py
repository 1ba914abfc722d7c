"""Measures how a loss is put together: which means and sums it has, and by what each is multiplied.

It listens to the gradients on their way through the loss's scalars, and so needs no replay.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from ...runtime.tensors import local
from . import suppress_errors

_LINEAR = (
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Neg",
    "ToCopy",
    "Clone",
    "Alias",
    "View",
    "Reshape",
    "Squeeze",
    "Unsq",
)
_REDUCING = ("Mean", "Sum")
_MEAN = 1  # torch's code for that reduction
_MOST_NODES = 512

Edge = tuple[Any, int]  # an autograd node, and which of its op's outputs


@dataclass(frozen=True)
class Term:
    op: str
    is_a_mean: bool  # or else a sum
    count: float  # of the values that it scores
    rows: int  # their first dimension
    factors: tuple[float, ...]  # innermost first

    @property
    def weight(self) -> float:
        return math.prod(self.factors)


class LossTerms:
    def __init__(self, losses: list[Tensor], scale: Tensor | None = None) -> None:
        self.is_opaque = False  # a compiled or custom function makes a part of it
        self._scale = None if scale is None else scale.clone()
        self._paths: list[list[Edge]] = []
        self._waiting: list[list[Edge]] = [
            [(edge.node, edge.output_nr)] for edge in map(get_gradient_edge, _scalars(losses))
        ]
        self._gradients: dict[Edge, Tensor] = {}
        self._scored: dict[Any, tuple[Any, int]] = {}
        self.terms: list[Term] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Around the backward pass."""
        self._walk()
        with ExitStack() as hooks:
            for edge in {edge for path in self._paths for edge in path}:
                hooks.enter_context(edge[0].register_prehook(partial(self._note_gradient, edge)))
            for node in {path[-1][0] for path in self._paths}:
                hooks.enter_context(node.register_hook(partial(self._note_scored, node)))
            yield
        self.terms = [self._term(path) for path in self._paths if path[-1][0] in self._scored]
        self._paths, self._gradients, self._scored = [], {}, {}

    def _walk(self) -> None:
        for _ in range(_MOST_NODES):
            if not self._waiting:
                break
            path = self._waiting.pop()
            node, output = path[-1]
            name, inputs = node.name(), [edge for edge in node.next_functions if edge[0] is not None]
            if isinstance(node, BackwardCFunction):  # a wrapper's only hands its tensors on
                handed = [edge for edge in node.next_functions[output : output + 1] if _is_scalar(edge)]
                self.is_opaque |= not handed
                self._waiting += [[*path, edge] for edge in handed]
            elif all(map(_is_scalar, inputs)):
                if name.startswith((*_LINEAR, *_REDUCING, "Stack")):
                    self._waiting += [[*path, edge] for edge in inputs]
            elif name.startswith(_REDUCING) or hasattr(type(node), "_saved_reduction"):
                self._paths.append(path)
        self._waiting = []

    @suppress_errors
    def _note_gradient(self, edge: Edge, gradients: Any) -> None:
        if (gradient := gradients[edge[1]]) is not None and gradient.numel():
            self._gradients[edge] = local(gradient.detach()).flatten()[0].clone()

    @suppress_errors
    def _note_scored(self, node: Any, given: Any, _: Any) -> None:
        if (gradient := next((each for each in given if each is not None), None)) is not None:
            values = local(gradient.detach())
            count: Any = values.numel()
            if node.name().startswith("NllLoss"):  # `count_nonzero` would copy what may be gigabytes
                count = (values.sum(dtype=torch.float32) / (values.amin() + values.amax())).nan_to_num()
            self._scored[node] = count, len(values) if values.dim() else 1

    def _term(self, path: list[Edge]) -> Term:
        node = path[-1][0]
        sizes = [1.0, *(float(self._gradients[edge]) for edge in path if edge in self._gradients)]
        factors = [inner / outer if outer else 0.0 for outer, inner in pairwise(sizes)]
        if self._scale is not None:
            scale = float(self._scale)
            index = min(range(len(factors)), key=lambda index: abs(factors[index] - scale))
            factors[index] /= scale
        is_a_mean = node.name().startswith("Mean") or getattr(node, "_saved_reduction", None) == _MEAN
        count, rows = self._scored[node]
        return Term(node.name(), is_a_mean, float(count), rows, tuple(map(abs, reversed(factors))))


def _scalars(losses: list[Tensor]) -> list[Tensor]:
    return [loss for loss in losses if isinstance(loss, Tensor) and loss.grad_fn and loss.numel() == 1]


def _is_scalar(edge: Edge) -> bool:
    """A stack of losses counts as one."""
    node, output = edge
    if node is not None and node.name().startswith("Stack"):
        return all(_is_scalar(each) for each in node.next_functions if each[0] is not None)
    return node is not None and math.prod(node._input_metadata[output].shape) == 1
