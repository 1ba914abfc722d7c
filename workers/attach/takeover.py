"""Follows a training script for some steps, and keeps its model, batches and optimizer."""

import inspect
import math
from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..diagnosis import exceptions
from ..runtime.tensors import is_sharded, size_in_bytes
from .copies import plain_copy
from .events import Listener, Pass, Update
from .interception import Interception
from .loop import precision_of
from .models import Roots
from .script_recipe import OptimizerSettings, Taken
from .tape import Setting

_MOST_BYTES = 2**30  # of batches, after which the steps so far have to do
_PLAIN_SGD_ERROR = 0.01  # by which an update by hand may differ from a multiple of the gradient


class Taker(Listener):
    def __init__(
        self,
        wanted: int,
        training_began: Callable[[], None],
        keep: Callable[[Taken], NoReturn],
        refuse: Callable[[str], NoReturn],
    ) -> None:
        """It calls `keep` once it has the `wanted` steps, or `refuse` with the reason."""
        self._wanted, self._roots = wanted, Roots()
        self._training_began, self._keep, self._refuse = training_began, keep, refuse
        self.interception = Interception(self, self._roots)
        self.interception.recorder.inputs.host_limit = math.inf
        self.taken: Taken | None = None
        self._optimizer: Optimizer | None = None
        self._bytes, self._passed_over_one = 0, False
        self._by_hand: list[tuple[Tensor, Tensor, Tensor]] = []  # a weight, its value and its gradient

    def finish(self) -> NoReturn:
        self.interception.remove()
        if self.taken is None:
            self._refuse("it ended, and no backward pass through an nn.Module was seen in its process")
        self._keep(self.taken)

    def gave_up(self, error: Exception) -> None:
        self._refuse(f"its step could not be followed ({exceptions.summary(error)})")

    def before_forward(self) -> None:
        if self._by_hand and self.taken:
            self._measure_the_update_by_hand(self.taken)

    def before_update(self, update: Update) -> None:
        if not all(each.tape.complete for each in update.passes) and not self._passed_over_one:
            self._passed_over_one = True  # the recorder may have begun too late, and has learnt from it
            return
        if reason := self._why_not(update):
            self._refuse(reason)
        if self.taken is None:
            self._optimizer, self.taken = update.optimizer, self._first(update)
            self._training_began()
        taken = self.taken
        taken.steps.append([each.tape for each in update.passes])
        if update.optimizer is not None:
            taken.rates.append([float(group["lr"] or 0.0) for group in update.optimizer.param_groups])
        elif len(taken.steps) == 1:
            trained = [weight for weight in update.parameters if weight.grad is not None]
            self._by_hand = [(w, w.detach().clone(), w.grad.clone()) for w in trained]  # type: ignore[union-attr]
        self._bytes += sum(_keep_on_the_host(each) for each in update.passes)
        if len(taken.steps) >= self._wanted or self._bytes > _MOST_BYTES:
            self.finish()

    def abandoned(self, passes: list[Pass]) -> None:
        """Such a batch is the very one that a trial should meet."""
        if self.taken and all(each.tape.complete for each in passes):
            self.taken.steps.append([each.tape for each in passes])
            self._bytes += sum(_keep_on_the_host(each) for each in passes)
            if len(self.taken.steps) >= self._wanted:
                self.finish()

    def _why_not(self, update: Update) -> str | None:
        if not update.passes or not self._roots.parameters():
            return "its optimizer stepped with no backward pass through an nn.Module before it"
        if self.taken and update.optimizer is not self._optimizer:
            return "it steps several optimizers, and a trial has one"
        if isinstance(update.optimizer, torch.optim.LBFGS):
            return "its optimizer runs the model again inside each step"
        if not all(each.tape.complete for each in update.passes):
            return "a part of its loss comes by a way that cannot be recorded, such as a hook"
        weights = set(self._roots.parameters().values())
        if any(map(is_sharded, weights)):
            return "it shards its model, whereas a trial wraps a plain one"
        if any(weight not in weights and weight.grad is not None for weight in update.parameters):
            return "its optimizer trains a tensor that is in no module which it calls"
        if self.taken and any(
            m not in self.taken.setting.names for p in update.passes for m in p.tape.modules
        ):
            return f"it calls another model from step {len(self.taken.steps)} on"
        return None

    def _first(self, update: Update) -> Taken:
        habits, names = self.interception.recorder.habits, dict(self._roots.names)
        weights = {weight: name for name, weight in self._roots.parameters().items()}
        half = precision_of(self._roots, habits)[1]
        setting = Setting(
            names, weights, half, habits.autocast is not None, habits.inner_autocast, faithful=False
        )
        groups = update.optimizer.param_groups if update.optimizer else [{"params": update.parameters}]
        named = [
            group | {"params": [weights[p] for p in group["params"] if p in weights]} for group in groups
        ]
        kind = type(update.optimizer) if update.optimizer else torch.optim.SGD
        accepted = inspect.signature(kind).parameters
        defaults = update.optimizer.defaults if update.optimizer else {}
        return Taken(
            plain_copy(self._roots.model, with_weights=True),
            setting,
            OptimizerSettings(
                kind, named, {key: value for key, value in defaults.items() if key in accepted}
            ),
            first_loss=float(update.passes[0].loss),
            clip_norm=update.clipping.limit if update.clipping else None,
        )

    def _measure_the_update_by_hand(self, taken: Taken) -> None:
        """Such as `p -= lr * p.grad`, which is SGD."""
        moved = torch.cat(
            [(before - weight.detach()).flatten() for weight, before, _ in self._by_hand]
        ).double()
        gradient = torch.cat([gradient.to_dense().flatten() for _, _, gradient in self._by_hand]).double()
        self._by_hand = []
        rate = float(moved @ gradient / (gradient @ gradient))
        if not (rate > 0 and (moved - rate * gradient).norm() <= _PLAIN_SGD_ERROR * moved.norm()):
            self._refuse("it has no torch optimizer, and its own update is not plain SGD")
        if clipping := self.interception.clipping:
            taken.clip_norm = clipping.limit
            rate /= min(1.0, clipping.limit / (float(clipping.norm) + 1e-6))
        taken.rates.append([rate])


def _keep_on_the_host(micro_batch: Pass) -> int:
    for constant in micro_batch.tape.batch:
        constant.value = constant.value.cpu()
    return size_in_bytes([constant.value for constant in micro_batch.tape.batch])
