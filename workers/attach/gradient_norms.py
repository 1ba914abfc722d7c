"""The size of an update's gradients as backward left them, however the loop then clips them."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..runtime.readout import read_numbers
from ..runtime.tensors import is_sharded, local
from .events import Update


class GradientNorms:
    def __init__(self) -> None:
        self._norms: dict[Tensor, Tensor] = {}
        self._passes = 0  # of the last update, before the last of which none need be measured
        self._clipping_tells = False  # the loop's own clipping takes this very norm

    def after_pass(self, count: int, weights: Iterable[Tensor]) -> None:
        self._norms = {}
        if count >= self._passes and not self._clipping_tells:
            graded = {weight: weight.grad for weight in weights if weight.grad is not None}
            self._norms = dict(zip(graded, _norms_of(graded.values()), strict=True))

    def read(self, update: Update) -> tuple[float, float]:
        """This rank's loss and squared gradient norm: the step's one wait for the device."""
        if update.norm is not None:
            self._clipping_tells = True
            return sum(read_numbers([each.loss for each in update.passes])), update.norm * update.norm
        graded = [weight for weight in update.parameters if weight.grad is not None]
        clipping, self._passes = update.clipping, len(update.passes)
        taken = clipping.norm if clipping and clipping.gradients == len(graded) else None
        clipped_at = [] if taken is None or is_sharded(taken) else [taken]
        earlier = [self._norms[weight] for weight in graded if weight in self._norms]
        earlier = earlier if len(earlier) == len(graded) else []
        now = [] if earlier or clipped_at else _norms_of(update.gradients())
        numbers = read_numbers([*(each.loss for each in update.passes), *clipped_at, *earlier, *now])
        losses, sizes = numbers[: self._passes], numbers[self._passes :]
        if earlier:
            norm = math.hypot(*sizes[len(clipped_at) :]) / (update.loss_scale or 1.0)
            self._clipping_tells = bool(clipped_at) and math.isclose(norm, sizes[0], rel_tol=0.02)
        else:
            norm = math.hypot(*sizes) / update.gradient_scale
            self._clipping_tells &= bool(clipped_at)
        if not math.isfinite(norm) and all(each.isfinite().all() for each in update.gradients()):
            # Only the squares overflowed, or else the loop has mended its gradients.
            norm = math.hypot(*(float(each.abs().double().norm()) for each in update.gradients()))
            norm /= update.gradient_scale
        return sum(losses), norm * norm


def _norms_of(gradients: Iterable[Tensor]) -> Sequence[Tensor]:
    values = [torch.view_as_real(each) if each.is_complex() else each for each in map(local, gradients)]
    narrow = any(each.element_size() < 4 for each in values)
    return torch._foreach_norm(values, 2, dtype=torch.float32 if narrow else None) if values else ()
