"""Whether gradients are clipped at the wrong scale, or where that changes nothing."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...runtime.conduct import Clipping
from ...runtime.readout import read_numbers
from ...runtime.tensors import is_sharded, parameters_of, size_of
from ...schema import thresholds
from ...schema.records import Finding
from ...schema.vocabulary import Mistake
from ...watch.watch import Watch
from . import Audit

_MEASURED = 4  # updates in which the gradients are measured again after they were clipped


class ScaledClip(Audit):
    check = Mistake.SCALED_CLIP

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._shrunk, self._measured = 1.0, 0  # by which the gradients were divided after they were clipped
        self._by_hand: Clipping | None = None  # which shows only in what it left
        self._idle_before = False

    def _clippings(self) -> tuple[list[Clipping], list[Clipping]]:
        """Those of this update's gradients, and those that were meant for them and came at another time."""
        conduct = self.conduct
        if conduct.optimizer is None:  # an update by hand comes at a moment that is not seen
            return [], []
        own = set(map(id, conduct.parameters)) if conduct.clippings else set()
        meant = [
            each
            for each in conduct.clippings
            if not own.isdisjoint(map(id, each.parameters)) or self._is_astray(each)
        ]
        working = [each for each in meant if each.gradients and each.after_passes == conduct.passes]
        working += [self._by_hand] if self._by_hand else []
        # A huge limit only serves to read the norm.
        return working, [] if working else [each for each in meant if each.limit < thresholds.NO_LIMIT]

    def _is_astray(self, clipping: Clipping) -> bool:
        """It is given no weights, or those of a copy that nothing trains."""
        if clipping.gradients:
            return False
        held = {id(weight) for optimizer in self.subject.optimizers for weight in parameters_of(optimizer)}
        return held.isdisjoint(map(id, clipping.parameters))

    def updating(self) -> AbstractContextManager[Any]:
        self._shrunk = 1.0
        self._by_hand, conduct = None, self.conduct
        if conduct.loss_scale and not conduct.clippings and self._measured < _MEASURED:
            self._measured += 1
            now = _norm_of(conduct.parameters) / conduct.gradient_scale
            if (
                0 < now * thresholds.LEAST_LOSS_SCALE < self.watch.grad_norm
                and not self.subject.parallel.sharded
            ):
                norm = torch.tensor(self.watch.grad_norm * conduct.loss_scale)
                self._by_hand = Clipping(
                    now * conduct.loss_scale, norm, conduct.parameters, 1, conduct.passes, conduct.line, False
                )
        for clipping in self._clippings()[0][-1:]:
            if self.conduct.loss_scale is not None:
                self._shrunk = 1.0 if clipping.unscaled else self.conduct.loss_scale
            elif self._measured < _MEASURED and clipping.norm is not None and not is_sharded(clipping.norm):
                self._measured += 1
                now = _norm_of(clipping.parameters)
                self._shrunk = min(float(clipping.norm), clipping.limit) / now if now else 1.0
        return nullcontext()

    def examine(self) -> Iterator[Finding]:
        working, idle = self._clippings()
        if working and self._shrunk >= thresholds.LEAST_LOSS_SCALE:
            clipping, limit = working[-1], working[-1].limit / self._shrunk
            # A limit may be multiplied by the scale instead.
            if limit < thresholds.SMALLEST_LIMIT and clipping.limit <= thresholds.LARGEST_LIMIT:
                norm = "" if clipping.norm is None else f", and their norm is {self._true_norm(clipping):.3g}"
                yield self.finding(
                    f"Gradients are clipped to {clipping.limit:.3g} while they are still {self._shrunk:,.0f} "
                    f"times too large. So the true ones are clipped to {limit:.2g}{norm}. Updates shrink, or "
                    "lose the gradient's size, and change whenever the loss scale does.",
                    "Unscale first, as with scaler.unscale_(optimizer), and then clip.",
                    clipping.line,
                )
        if idle and self._idle_before:
            why = "does not come between the last backward pass and the optimizer's step"
            if not idle[-1].parameters:
                why = "is given no weights, as by a generator that was used up"
            elif self._is_astray(idle[-1]):
                why = "is given weights that have no gradient and no optimizer"
            yield self.finding(
                f"Clipping to {idle[-1].limit:g} {why}. The update is not clipped, so one bad batch can "
                "throw the run.",
                "Clip model.parameters() after the last backward pass, just before the step.",
                idle[-1].line,
            )
        self._idle_before = bool(idle) or (self._idle_before and not self.conduct.clippings)

    def _true_norm(self, clipping: Clipping) -> float:
        assert clipping.norm is not None
        return float(size_of(clipping.norm)) / self._shrunk


def _norm_of(weights: list[Tensor]) -> float:
    return math.hypot(*read_numbers([size_of(weight.grad) for weight in weights if weight.grad is not None]))
