"""Follows a training script for some steps, audits them, and keeps its model, batches and optimizers."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Number
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..diagnosis import exceptions
from ..probes import AUDITS
from ..runtime.conduct import Clip, Clipping, Recorded
from ..runtime.tensors import is_sharded, size_in_bytes
from ..schema.vocabulary import Mistake, OnFault
from ..watch.schedules import AUDITED
from ..watch.watch import Watch
from .adapter import Adapter
from .copies import plain_copy
from .events import Pass, Update
from .loop import Loop, precision_of
from .responder import Responder
from .script_recipe import OptimizerSettings, Taken, TakenStep
from .tape import Setting

_MOST_BYTES = 2**30  # of batches, after which the steps so far have to do
_PLAIN_SGD_ERROR = 0.01  # by which an update by hand may differ from a multiple of the gradient


class _Nobody:
    """An audience that does not listen."""

    folder = Path()

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


class _Bystander(Responder):
    """A fault of precision is left to the trials."""

    def respond(self, watch: Watch, after_the_update: bool = False) -> bool:
        watch.diagnosis = watch.measured.fault = None
        watch.replays.release()
        return False


@dataclass
class _Step:
    """In the script's own objects, as their names may yet change."""

    passes: list[Pass]
    resting: list[nn.Module]
    applied: bool = False
    optimizers: list[Optimizer | None] = field(default_factory=list)
    groups: dict[Optimizer | None, list[dict[str, Any]]] = field(default_factory=dict)
    clippings: list[Clipping] = field(default_factory=list)


class Taker(Adapter):
    def __init__(
        self,
        wanted: int,
        training_began: Callable[[], None],
        keep: Callable[[Taken], NoReturn],
        refuse: Callable[[str], NoReturn],
    ) -> None:
        """It calls `keep` once it has the `wanted` steps, or `refuse` with the reason."""
        nobody: Any = _Nobody()
        super().__init__(nobody, _Bystander(nobody, OnFault.CONTINUE), SystemExit)
        self.interception.recorder.inputs.host_limit = math.inf
        self.interception.recorder.listens_early = True  # from the moment that it has an optimizer
        self.steps: list[_Step] = []
        self._wanted, self._training_began, self._keep, self._refuse = wanted, training_began, keep, refuse
        self._model = nn.Module()  # each module as it was before its first update
        self._copied: dict[nn.Module, nn.Module] = {}
        self._stepping: list[Optimizer | None] = []
        self._clipped_by_hand: list[Clipping] = []  # which comes after what counts as the update
        self._bytes, self._passed_over_one = 0, False
        self._by_hand: list[tuple[Tensor, Tensor, Tensor]] = []  # a weight, its value and its gradient

    def hand_over(self, cut_short: bool = False) -> NoReturn:
        self.finish(cut_short=cut_short)
        if not self.steps:
            self._refuse("it ended, and no backward pass through an nn.Module was seen in its process")
        if not self.steps[0].groups:
            self._refuse("it has no torch optimizer, and ended before its own update could be measured")
        self._keep(self._taken())

    def gave_up(self, error: Exception) -> None:
        self._refuse(f"its step could not be followed ({exceptions.summary(error)})")

    def models_changed(self) -> None:
        if self.steps:  # the first stage of its training is the one that is checked
            self.hand_over(cut_short=True)

    def before_forward(self) -> None:
        if self._by_hand:
            self._measure_the_update_by_hand()
        self._end_if_enough()
        super().before_forward()

    def before_update(self, update: Update) -> None:
        if all(each.tape.complete for each in update.passes) or self._passed_over_one:
            self._take(update)
        else:  # the recorder may have begun too late, and has learnt from it
            self._passed_over_one = True
        super().before_update(update)

    def after_update(self, update: Update) -> None:
        super().after_update(update)
        if len(self._stepping) == 1 and not self._by_hand:  # or another may follow, on the same gradients
            self._end_if_enough()

    def abandoned(self, passes: list[Pass]) -> None:
        """Such a batch is the very one that a trial should meet."""
        if self.steps and all(each.tape.complete for each in passes):
            self._add(replace(self.steps[-1], passes=passes, applied=False))
            self._end_if_enough()

    def _new_watch(self, loop: Loop) -> Watch:
        return Watch(loop, AUDITS, AUDITED, self.measured)

    def _end_if_enough(self) -> None:
        if len(self.steps) >= self._wanted or self._bytes > _MOST_BYTES:
            self.hand_over(cut_short=True)

    def _add(self, step: _Step) -> None:
        self.steps.append(step)
        self._bytes += sum(map(_keep_on_the_host, step.passes))

    def _take(self, update: Update) -> None:
        if reason := self._why_not(update):
            self._refuse(reason)
        if not self.steps:
            self._training_began()
        if self._copied.keys() != self._roots.names.keys():
            self._copy_the_model()
        if not (update.shared and self.steps):
            self._add(_Step(update.passes, [module for module in self._roots.names if not module.training]))
        step, optimizer = self.steps[-1], update.optimizer
        self._stepping += [] if optimizer in self._stepping else [optimizer]
        step.applied = update.applies
        step.optimizers.append(optimizer)
        for clipping in update.clippings:
            if clipping.gradients and clipping.after_passes == self.interception.conduct.passes:
                scale = 1.0 if clipping.unscaled else update.loss_scale or 1.0
                step.clippings.append(replace(clipping, limit=clipping.limit / scale))
        if optimizer is not None:
            step.groups[optimizer] = list(map(_numbers_of, optimizer.param_groups))
        elif len(self.steps) == 1:
            trained = [weight for weight in update.parameters if weight.grad is not None]
            self._by_hand = [(w, w.detach().clone(), w.grad.clone()) for w in trained]  # type: ignore[union-attr]

    def _why_not(self, update: Update) -> str | None:
        if not update.passes or not self._roots.parameters():
            return "its optimizer stepped with no backward pass through an nn.Module before it"
        if isinstance(update.optimizer, torch.optim.LBFGS):
            return "its optimizer runs the model again inside each step"
        if not all(each.tape.complete for each in update.passes):
            return "a part of its loss comes by a way that cannot be recorded, such as a hook"
        weights = set(self._roots.parameters().values())
        if any(map(is_sharded, weights)):
            return "it shards its model, whereas a trial wraps a plain one"
        if any(weight not in weights and weight.grad is not None for weight in update.parameters):
            return "its optimizer trains a tensor that is in no module which it calls"
        return None

    def _copy_the_model(self) -> None:
        """Again when it grows, as by a generator that joins its critic."""
        self._model, earlier = plain_copy(self._roots.model, with_weights=True), self._copied
        self._copied = {module: self._model.get_submodule(name) for module, name in self._roots.names.items()}
        for module, first in earlier.items():
            if module not in self._copied:
                self._refuse(f"it calls another model from step {len(self.steps)} on")
            self._copied[module]._buffers.update(first._buffers)
            for key, weight in self._copied[module]._parameters.items():
                if weight is not None:
                    weight.data = first._parameters[key].data  # type: ignore[union-attr]
        self._names = dict(self._roots.names)
        self._weights = {weight: name for name, weight in self._roots.parameters().items()}
        self._precision, self._half = precision_of(self._roots, self.interception.recorder.habits)

    def _taken(self) -> Taken:
        habits, steps = self.interception.recorder.habits, self.steps
        turns = list(dict.fromkeys(frozenset(step.optimizers) for step in steps))
        if sum(map(len, turns)) > len(self._stepping):
            self._refuse("its optimizers neither always step together nor take turns")
        groups = {each: next(s.groups[each] for s in steps if each in s.groups) for each in self._stepping}
        taken = []
        for step in steps:
            groups |= step.groups
            taken.append(
                TakenStep(
                    [each.tape for each in step.passes],
                    turns.index(frozenset(step.optimizers)),
                    [group for each in self._stepping for group in groups[each]],
                    list(map(self._clip_of, step.clippings or self._clipped_by_hand)),
                    [self._names[module] for module in step.resting if module in self._names],
                )
            )
        optimizers = [
            self._settings_of(each, next(index for index, turn in enumerate(turns) if each in turn))
            for each in self._stepping
        ]
        uses_autocast = habits.autocast is not None
        setting = Setting(self._names, self._weights, self._half, uses_autocast, habits.inner_autocast, False)
        return Taken(
            self._model, setting, optimizers, taken, float(steps[0].passes[0].loss), self._recorded()
        )

    def _recorded(self) -> Recorded:
        """A step that the script skipped, and a trial does not, is the last that the two can share."""
        shared = next((index + 1 for index, step in enumerate(self.steps) if not step.applied), None)
        losses = [sum(float(each.loss) for each in step.passes) for step in self.steps[:shared]]
        checks = [check for check in self.measured.checks if check.name in list(Mistake)]
        device = self.interception.recorder.device.type
        return Recorded(losses, self._precision == "fp32", device, self.measured.findings, checks)

    def _clip_of(self, clipping: Clipping) -> Clip:
        names = [self._weights[weight] for weight in clipping.parameters if weight in self._weights]
        return Clip(clipping.limit, frozenset(names), by_value=clipping.norm is None)

    def _settings_of(self, optimizer: Optimizer | None, turn: int) -> OptimizerSettings:
        groups = optimizer.param_groups if optimizer else [{"params": list(self._weights)}]
        named = [
            group | {"params": [self._weights[p] for p in group["params"] if p in self._weights]}
            for group in groups
        ]
        kind = type(optimizer) if optimizer else torch.optim.SGD
        accepted, defaults = inspect.signature(kind).parameters, optimizer.defaults if optimizer else {}
        return OptimizerSettings(kind, named, {k: v for k, v in defaults.items() if k in accepted}, turn)

    def _measure_the_update_by_hand(self) -> None:
        """Such as `p -= lr * p.grad`, which is SGD."""
        moved = torch.cat(
            [(before - weight.detach()).flatten() for weight, before, _ in self._by_hand]
        ).double()
        gradient = torch.cat([gradient.to_dense().flatten() for _, _, gradient in self._by_hand]).double()
        self._by_hand = []
        rate = float(moved @ gradient / (gradient @ gradient))
        if not (rate > 0 and (moved - rate * gradient).norm() <= _PLAIN_SGD_ERROR * moved.norm()):
            self._refuse("it has no torch optimizer, and its own update is not plain SGD")
        self._clipped_by_hand = list(self.interception.side_calls.clippings)
        for clipping in self._clipped_by_hand:
            if clipping.norm is not None:
                rate /= min(1.0, clipping.limit / (float(clipping.norm) + 1e-6))
        self.steps[0].groups[None] = [{"lr": rate}]


def _numbers_of(group: dict[str, Any]) -> dict[str, Any]:
    """What a schedule may change."""
    numbers = {key: value for key, value in group.items() if isinstance(value, Number | tuple)}
    return numbers | {"lr": float(group["lr"] or 0.0)}


def _keep_on_the_host(micro_batch: Pass) -> int:
    for constant in micro_batch.tape.batch:
        constant.value = constant.value.cpu()
    return size_in_bytes([constant.value for constant in micro_batch.tape.batch])
