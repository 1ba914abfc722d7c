"""The one training step that every recipe, precision mode and wrap policy goes through."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ...recipes.loader import Recipe
from ..precision.policy import Policy
from ..precision.scaling import LossScaler
from ..runtime.conduct import Clip
from ..runtime.storage import off_device
from ..runtime.subject import Part, StepHooks, Subject
from ..runtime.tensors import local
from ..schema.vocabulary import Phase
from ..wrapping.parallel import Unsharded
from . import batches, optimizers, turns
from .schedule import Schedule

_UNWATCHED = StepHooks()


@dataclass(kw_only=True)
class Trainer(Subject):
    recipe: Recipe
    policy: Policy
    parallel: Unsharded
    scaler: LossScaler
    schedule: Schedule
    owners: dict[str, int]  # where each optimizer has its own loss: whose each parameter is

    def step(self, batch: Any, hooks: StepHooks = _UNWATCHED) -> float:
        """Takes one whole step, and returns its loss."""
        with self.policy.matmul_precision(), hooks.computing():
            own_loss = self._forward_and_backward(batch, hooks)
            own_squared_norm = self._unscale()
        loss, grad_norm = self._agree(own_loss, own_squared_norm)
        hooks.after_backward(loss, grad_norm)
        finite = math.isfinite(loss) and math.isfinite(grad_norm)
        if finite:
            with self.policy.matmul_precision(), hooks.updating():
                self._clip(batch, grad_norm)
                self._update()
        self.scaler.update(overflowed=not finite)
        hooks.after_step()
        self.zero_grad()
        return loss

    def loss_of(self, batch: Any) -> float:
        """The loss as a step would find it, with no update. Every rank must ask."""
        with self.policy.matmul_precision():
            loss = self._forward_and_backward(batch, _UNWATCHED)  # the wrappers wait for a backward pass
        self.zero_grad()
        return self._agree(loss, torch.zeros((), dtype=torch.float64))[0]

    def _forward_and_backward(self, batch: Any, hooks: StepHooks) -> Tensor:
        """Leaves scaled gradients, averaged over ranks. Returns this rank's share of the loss."""
        parts = batches.parts_of(self.recipe, self.spec, batch, self.ranks.size)
        count = len(parts) // self.ranks.size
        own = parts[self.ranks.rank * count :][:count]
        self.parallel.checks_order = self.ranks.device.type == "cpu" or self.recomputation.active
        return self._in_turns(own, hooks) if self.owners else self._passes(own, hooks)

    def _in_turns(self, parts: list[Part], hooks: StepHooks) -> Tensor:
        """Each optimizer's parameters keep the gradient of its own loss alone."""
        parameters, losses = self.parallel.parameters, []
        kept: dict[str, Tensor | None] = {}
        for turn, its_parts in groupby(parts, lambda part: turns.turn_of(part.batch)):
            losses.append(self._passes(list(its_parts), hooks))
            kept |= {name: parameters[name].grad for name, owner in self.owners.items() if owner == turn}
            self.zero_grad()
        for name, gradient in kept.items():
            parameters[name].grad = gradient
        return torch.stack(losses).sum()

    def _passes(self, parts: list[Part], hooks: StepHooks) -> Tensor:
        total = torch.zeros((), device=self.ranks.device)
        for part in parts:
            with self.parallel.passing(last=part is parts[-1]):
                self.phase = Phase.FORWARD
                placed = self.policy.place(part.batch)
                with hooks.forward(), self.policy.autocast():
                    loss = self.parallel.call(partial(turns.loss, self.recipe, self.model, placed)).float()
                self.phase = Phase.BACKWARD
                (loss * (part.share * self.ranks.size * self.scaler.scale)).backward()
            if part.share:  # a part with no tokens has a loss of 0/0
                total = total + loss.detach() * part.share
        self.parallel.after_backward()
        return total

    def _unscale(self) -> Tensor:
        """Hands true gradients to the optimizer. Returns this rank's share of their squared norm."""
        self.phase = Phase.OPTIMIZER
        for name, target in self.updated.items():
            parameter = self.parallel.parameters[name]
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
            if target is not parameter:
                with off_device() if self.spec.wrap.offload_params else nullcontext():
                    target.grad = None if parameter.grad is None else parameter.grad.float()
        gradients = self.gradients()
        if gradients and self.scaler.enabled:
            torch._foreach_mul_(list(gradients.values()), 1 / self.scaler.scale)
        return self._squared_norm(gradients)

    def _squared_norm(self, gradients: dict[str, Tensor]) -> Tensor:
        if not gradients:
            return torch.zeros((), dtype=torch.float64)
        norms = list(torch._foreach_norm(list(gradients.values()), 2, dtype=torch.float32))
        if self.spec.wrap.offload_params:
            norms = [norm.to(self.ranks.device) for norm in norms]
        squares = torch.stack(norms).double().square()
        if self.ranks.size > 1:
            squares = squares / squares.new_tensor([self.parallel.copies(name) for name in gradients])
        return squares.sum()

    def _agree(self, loss: Tensor, squared_norm: Tensor) -> tuple[float, float]:
        """The global loss and gradient norm: the step's one wait for the device, the same on all ranks."""
        both = torch.stack([loss.double(), squared_norm.to(loss.device)])
        loss_value, squared = self.ranks.total(both).tolist()
        return loss_value, math.sqrt(squared)

    def _clip(self, batch: Any, grad_norm: float) -> None:
        limit, script = self.spec.train.clip_norm, self.recipe.script
        clips: list[Clip] = [Clip(limit)] if limit is not None else script.clips(batch) if script else []
        for clip in clips:
            own = {n: g for n, g in self.gradients().items() if clip.weights is None or n in clip.weights}
            if clip.by_value:
                for gradient in own.values():
                    gradient.clamp_(-clip.limit, clip.limit)
                continue
            norm = grad_norm
            if len(clips) > 1 or not (
                clip.weights is None or clip.weights.issuperset(self.parallel.parameters)
            ):
                norm = math.sqrt(self.ranks.total(self._squared_norm(own)))
            if own and norm > clip.limit:
                torch._foreach_mul_(list(own.values()), clip.limit / (norm + 1e-6))

    def _update(self) -> None:
        self.schedule.before_update(self.updates)
        with self.parallel.updating():
            for optimizer in self.optimizers:
                optimizers.step(optimizer)
        self._publish()
        self.schedule.after_update()
        self.updates += 1

    def _publish(self) -> None:
        """Brings what the optimizer changed into the model, on every rank."""
        if self.policy.mode.master_weights and self.updated:
            parameters = [local(self.parallel.parameters[name]) for name in self.updated]
            with torch.no_grad():
                torch._foreach_copy_(parameters, [local(master) for master in self.updated.values()])
        self.parallel.after_update()

    def zero_grad(self) -> None:
        for tensor in (*self.parallel.parameters.values(), *self.updated.values()):
            tensor.grad = None

    @property
    def lr(self) -> float:
        return max(self.schedule.rates(self.updates))
