"""Runs a saved step again, on a second and unwrapped model, in any precision. The trial never notices."""

import copy
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..precision.policy import Policy
from ..runtime import randomness, ranks
from ..runtime.module_state import Key, LocalState, read_state, write_state
from ..runtime.paging import Pager
from ..runtime.subject import Part, Subject
from ..runtime.tensors import HALF, is_finite, widen
from ..schema.modes import MODES
from . import exceptions
from .moment import Moment

_ROUND_STEPS = 16  # a value with no more than four bits, such as 0.75, is taken to be meant


class Observer:
    """Looks on during a replay. This one sees nothing."""

    def forward(self, model: nn.Module) -> AbstractContextManager[Any]:
        return nullcontext()

    def backward(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def wants_backward(self, loss: Tensor) -> bool:
        """Sees each micro-batch's loss. False ends the replay there."""
        return True

    def saw_gradients(self, gradients: list[Tensor]) -> None:
        pass


@dataclass
class Replayed:
    loss: float = 0.0
    gradients: dict[str, Tensor] = field(default_factory=dict)  # unscaled, in fp32, on the host
    buffers: dict[Key, Tensor] = field(default_factory=dict)  # rank 0's, after the step
    error: Exception | None = None
    drew_random_numbers: bool = False
    looked_for_ranks: bool = False  # as CLIP does, to gather negatives

    @cached_property
    def sound(self) -> bool:
        return (
            self.error is None and math.isfinite(self.loss) and all(map(is_finite, self.gradients.values()))
        )


class Replayer:
    def __init__(self, subject: Subject, pager: Pager | None = None) -> None:
        self._subject, self._rerun = subject, subject.rerun
        policy = Policy.of(subject.spec, subject.ranks.device)
        self.policy = replace(policy, imitated_units=subject.parallel.narrow_units)
        self.fp32 = Policy(MODES["fp32"], subject.ranks.device)
        self.pager = pager or Pager(None)

    @cached_property
    def model(self) -> nn.Module:
        subject = self._subject
        with randomness.preserved(subject.ranks.device), nullcontext() if subject.is_live else ranks.alone():
            model = self._rerun.build()
        model = copy.deepcopy(model) if model is subject.model else model
        self._built: dict[str, Tensor] = {}
        for name, parameter in model.named_parameters():
            self._built[name] = parameter.data = self.pager.adopt(parameter.data)
        self._built_buffers = read_state(dict(model.named_modules()), subject.ranks.device).buffers
        self._unset_buffers = {
            (name, key) for name, module in model.named_modules() for key, _ in module._buffers.items()
        } - self._built_buffers.keys()
        return model

    def run(
        self,
        moment: Moment,
        policy: Policy,
        observer: Observer | None = None,
        split: bool = True,
        parts: list[Part] | None = None,
    ) -> Replayed:
        """Each rank's micro-batches in turn, with that rank's random state; or else the batch whole.

        `parts` stand in for the moment's own.
        """
        replayed, model, observer = Replayed(), self.model, observer or Observer()
        scale = moment.loss_scale if policy.mode.scale_loss else 1.0
        with randomness.preserved(policy.device), policy.matmul_precision(), ExitStack() as undo:
            asked = undo.enter_context(self._rerun.isolated(model))
            try:
                undo.enter_context(self._holding(moment))
                states = moment.ranks if split else moment.ranks[:1]
                parts = parts or self._rerun.parts(moment.batch, len(states))
                self._passes(states, parts, policy, observer, scale, replayed, undo)
            except Exception as error:
                # The traceback holds the pass's tensors, and so the memory that has just run out.
                replayed.error = MemoryError(str(error)) if exceptions.lacks_memory(error) else error
                return replayed
            replayed.looked_for_ranks = asked.called
            gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
            observer.saw_gradients(list(gradients.values()))
            divisor = scale * (len(moment.ranks) if split else 1)
            for name, gradient in gradients.items():
                dense = gradient.to_dense().float().cpu()
                replayed.gradients[name] = dense if divisor == 1 else dense / divisor
        return replayed

    @contextmanager
    def _holding(self, moment: Moment) -> Iterator[None]:
        parameters = dict(self.model.named_parameters())
        for name, parameter in parameters.items():
            weights = moment.weights.get(name, self._built[name])
            parameter.data = widen(weights.to(self.policy.device, copy=True))
            parameter.grad = None
        try:
            yield
        finally:
            for name, parameter in parameters.items():  # gives the device's memory back
                parameter.grad = None
                parameter.data = self._built[name]

    def _passes(
        self,
        states: list[LocalState],
        parts: list[Part],
        policy: Policy,
        observer: Observer,
        scale: float,
        replayed: Replayed,
        undo: ExitStack,
    ) -> None:
        model, modules = self.model, dict(self.model.named_modules())
        count = len(parts) // len(states)
        for rank, state in enumerate(states):
            for name, key in (
                self._unset_buffers - state.buffers.keys()
            ):  # an earlier replay may have made them
                modules[name]._buffers[key] = None
            write_state(modules, self.widened(state, policy), policy.device)
            if rank == 0:
                model.to(policy.device)
                for handle in policy.apply(model):
                    undo.enter_context(handle)
            else:
                policy.cast(model)
            randomness.restore(state.random)
            for part in parts[rank * count :][:count]:
                placed = policy.place(part.batch)
                with observer.forward(model), policy.autocast():
                    loss = self._rerun.loss(model, placed).float()
                if not observer.wants_backward(loss) and part.share:  # with no tokens, a loss is 0/0
                    replayed.loss += loss.item()
                    return
                with observer.backward():
                    (loss * (part.share * len(states) * scale)).backward()
                replayed.loss += loss.item() * part.share if part.share else 0.0
            if rank == 0:
                after = read_state(modules, policy.device)
                replayed.buffers = after.buffers
                replayed.drew_random_numbers = not randomness.same(after.random, state.random)

    def widened(self, state: LocalState, policy: Policy) -> LocalState:
        """A constant buffer, such as a table of positions, gets back the digits that the cast took."""
        buffers = {}
        for key, value in state.buffers.items():
            built = self._built_buffers.get(key)
            constant = built is not None and value.dtype in HALF and torch.equal(built.to(value), value)
            if constant and self._subject.is_live:
                built = _as_if_unrounded(value)
            buffers[key] = widen(built if constant else value)
        attributes = state.attributes if policy is self.policy else widen(state.attributes)
        return LocalState(state.random, buffers, attributes)


def _as_if_unrounded(values: Tensor) -> Tensor:
    """A user's own cast left no digits to give back. Any others show as well whether they matter."""
    exact, spacing = values.float(), torch.finfo(values.dtype).eps
    if values.layout != torch.strided:
        return exact
    mantissa = exact.frexp().mantissa.nan_to_num(0.0, 0.0, 0.0)
    is_round = (mantissa * _ROUND_STEPS).frac() == 0
    if (is_round | ((exact.frac() == 0) & (exact.abs() <= 2 / spacing))).all():  # such as masks and counts
        return exact
    shares = torch.rand(values.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(
        exact.device
    )
    moved = exact * (1 + spacing * (shares - 0.5))
    return moved.where(~is_round & (moved.to(values.dtype) == values), exact)


def gradient_error(actual: dict[str, Tensor], expected: dict[str, Tensor], least_norm: float = 0.0) -> float:
    """The norm of the difference over the norm expected. A missing gradient counts as zero."""
    difference = sum(squared_differences(actual, expected).values()) ** 0.5
    scale = max(norm(expected), least_norm)
    return difference / scale if scale else float(difference > 0)


def squared_differences(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    zero = torch.zeros(())
    return {
        name: float(torch.linalg.vector_norm(actual.get(name, zero) - expected.get(name, zero))) ** 2
        for name in actual | expected
    }


def norm(gradients: dict[str, Tensor]) -> float:
    return (
        sum(float(torch.linalg.vector_norm(g, dtype=torch.float64)) ** 2 for g in gradients.values()) ** 0.5
    )
