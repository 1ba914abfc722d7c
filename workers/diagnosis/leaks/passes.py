"""What one replayed forward pass shows: the model's outputs, and what its loss scores against what."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.module_state import hookable
from ...runtime.tensors import floats_in
from ...tap.ops import seeing_calls
from ..origins import Site
from ..replay import Observer
from ..source_lines import model_line

BY_CLASS = ("cross_entropy", "nll_loss")
BY_VALUE = (
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy_with_logits",
    "kl_div",
)
_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm")
_BY_LENGTH = ("lt", "le", "gt", "ge", "pack_padded_sequence", "ctc_loss")
_MOST_COLUMNS, _MOST_OUTPUTS, _MOST_SCORED = 512, 16, 16


@dataclass
class Scored:
    """One call of a loss function."""

    site: Site
    predictions: Tensor  # with the classes or features last
    targets: Tensor
    counted: Tensor | None = None  # which of the predictions the loss depends on


@dataclass
class Seen:
    outputs: list[list[Tensor]] = field(default_factory=list)  # the first and last of each outermost module
    by_position: Tensor | None = None  # the last module's output that has a promised input's positions
    scored: list[Scored] = field(default_factory=list)
    embedded: list[Tensor] = field(default_factory=list)  # the ids that were looked up
    pad_ids: set[int] = field(default_factory=set)  # that the model or its loss singles out
    matches_numbers: bool = False  # it sets a tensor of integers against itself, as to find bounds
    reads_lengths: bool = False  # it makes a mask from integers, packs by them, or gives them to CTC
    shapes: list[torch.Size] = field(default_factory=list)  # of its products, which a router changes
    loss: float | None = None
    error: Exception | None = None


class Pass(Observer):
    """Batch statistics are switched off: they mix rows and positions by design, and would hide a leak."""

    promised_shape: tuple[int, ...] = ()

    def __init__(self, evaluating: bool = False) -> None:
        self.seen, self._evaluating = Seen(), evaluating
        self._modules: list[str] = []
        self._predictions: list[Tensor] = []
        self._length_before_packing = 0

    @property
    def site(self) -> Site:
        module = self._modules[-1] if self._modules else ""
        return Site(module, source=model_line(sys._getframe()), in_loss=not self._modules)

    @contextmanager
    def forward(self, model: nn.Module) -> Iterator[None]:
        modes = {module: module.training for module in model.modules()}
        with ExitStack() as stack:
            for name, module in hookable(model.named_modules()):
                enter = lambda *_, name=name: self._modules.append(name)  # noqa: E731
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            for module, training in modes.items():
                module.training = training and not self._evaluating
                stack.callback(setattr, module, "training", training)
            with seeing_calls(self._see):
                yield

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        self._modules.pop()
        for each in floats_in(result)[:1] if self.promised_shape else ():
            if each.dim() == 3 and each.shape[:2] == self.promised_shape:
                self.note_results([each])
                self.seen.by_position = _kept(each)
        if not self._modules and len(self.seen.outputs) < _MOST_OUTPUTS:
            outputs = [each for each in floats_in(result) if each.numel() > 1]
            outputs = [*outputs[:1], *[each for each in outputs[1:] if each.dim() == 3][-1:]]
            self.note_results(outputs[:1])
            self.seen.outputs += [list(map(_kept, outputs))] if outputs else []

    def note_results(self, results: list[Tensor]) -> None:
        pass

    def call(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def _see(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        op = name.strip("_")  # as a function, an operator or in place
        if op in _BY_LENGTH and len(args) > 1 and isinstance(args[1], Tensor):
            self.seen.reads_lengths |= not args[1].is_floating_point()
        if func is nn.functional.batch_norm:
            args, kwargs = _without_statistics(*args, **kwargs)
        elif name in _PRODUCTS and args:
            self.seen.shapes.append(args[0].shape)
        elif func is nn.functional.embedding:
            self.seen.embedded.append(args[0].cpu())
            self.seen.pad_ids |= {kwargs.get("padding_idx")} - {None}
        elif op in ("eq", "ne", "gt") and type(args[-1]) is int and args[0].dim() == 2:
            self.seen.pad_ids |= set() if args[0].is_floating_point() else {args[-1]}
        elif op in ("eq", "ne") and _are_views_of_one(*args[:2]):
            self.seen.matches_numbers |= not args[0].is_floating_point()
        elif name == "_pack_padded_sequence":
            self._length_before_packing = args[0].shape[1 if args[2] else 0]
        elif name == "_pad_packed_sequence" and self._evaluating and args[4] == len(args[1]):
            # A row that is run alone would lose the padding that longer rows give it.
            args = (*args[:4], max(args[4], self._length_before_packing))
        elif name in (*BY_CLASS, *BY_VALUE, "gather") and len(self.seen.scored) < _MOST_SCORED:
            self._note_scored(name, args, kwargs)
        elif op == "sub" and not self._modules and len(self.seen.scored) < _MOST_SCORED:
            self._note_error_by_hand(args)
        return self.call(name, func, args, kwargs)

    def _note_error_by_hand(self, args: Any) -> None:
        pair = sorted(floats_in(args), key=lambda each: not each.requires_grad)
        is_alike = len(pair) == 2 and pair[0].shape == pair[1].shape and pair[0].dim() > 1
        if is_alike and not pair[1].requires_grad:
            self._note_scored("sub", pair, {})

    def _note_scored(self, name: str, args: Any, kwargs: Any) -> None:
        given, targets = args[0], args[-1] if name == "gather" else args[1]
        if not (isinstance(targets, Tensor) and given.requires_grad and given.dim()):
            return
        if name == "gather":  # a loss by hand
            picks = targets.shape == (*given.shape[:-1], 1) and "LogSoftmax" in type(given.grad_fn).__name__
            if not picks:
                return
            targets = targets.squeeze(-1)
        self.seen.pad_ids |= {kwargs.get("ignore_index")} - {None}
        self.note_results([given])
        self._predictions.append(given)
        site = Site(self.site.module, name, self.site.source)
        self.seen.scored.append(Scored(site, _kept(_classes_last(name, given)), _kept(targets)))

    def wants_backward(self, loss: Tensor) -> bool:
        self.seen.loss, self._predictions = loss.item(), []
        return False


class FirstPass(Pass):
    """Also finds which predictions count, however the loss leaves the others out."""

    def wants_backward(self, loss: Tensor) -> bool:
        with suppress(RuntimeError):  # as in a reentrant checkpoint
            gradients = torch.autograd.grad(loss, self._predictions, allow_unused=True)
            for scored, gradient in zip(self.seen.scored, gradients, strict=True):
                flows = gradient is not None and _classes_last(scored.site.op, gradient).ne(0).any(-1).cpu()
                scored.counted = torch.zeros(scored.predictions.shape[:-1], dtype=torch.bool) | flows
        return super().wants_backward(loss)


def _are_views_of_one(tensor: Tensor, other: Any = None) -> bool:
    return tensor._base is not None and tensor._base is getattr(other, "_base", None)


def _classes_last(op: str, predictions: Tensor) -> Tensor:
    return predictions.movedim(1, -1) if op in BY_CLASS and predictions.dim() > 2 else predictions


def _kept(tensor: Tensor) -> Tensor:
    """A large vocabulary's first logits stand for all."""
    values = tensor.detach()
    if not values.is_floating_point():
        return values.to("cpu", copy=True)
    return (values[..., :_MOST_COLUMNS] if values.dim() > 1 else values).to("cpu", torch.float32, copy=True)


def _without_statistics(given: Tensor, *statistics: Any, **options: Any) -> tuple[Any, Any]:
    plain = given.new_zeros(given.shape[1]), given.new_ones(given.shape[1])
    own = statistics[:2] if statistics[0] is not None else plain
    return (given, *own), options | {"training": False}
