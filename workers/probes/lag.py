"""How much of a fine-tuning step's loss is due only to small updates that are kept, but do not show yet.

Weights that start on a format's grid, as those of a checkpoint saved in it do, round back to their start
until they have moved half a spacing. So does a layer's 16-bit output, when an adapter that starts at zero is
added to it. Nothing is lost: the loss lags, and then catches up.
"""

import math

import torch
from torch import Tensor

from ..diagnosis.moment import Moment
from ..runtime.readout import read_numbers
from ..runtime.subject import Subject
from ..runtime.tensors import HALF, local, sample
from ..schema import thresholds
from ..schema.modes import MODES
from ..watch.probe import Found, Probe
from ..watch.watch import Watch

_MOST_REPLAYS = 6


class Lag(Probe):
    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        subject, self._dtype = self.subject, watch.replays.replayer.policy.compute
        self._steps = subject.spec.train.step_limit or 0
        may_lag = self._dtype in HALF and self._steps > 0 and not subject.spec.replica
        watch.starts_on_the_grid = may_lag and _starts_on_the_grid(subject, self._dtype)
        self._adapts = may_lag and not subject.is_live and _has_fresh_adapters(subject)

    def applies(self) -> bool:
        return not self.subject.is_live and (self._adapts or self.watch.starts_on_the_grid)

    def is_due(self) -> bool:
        """At the steps whose losses are compared with the twin's."""
        window, step = thresholds.comparison_window(self._steps), self.watch.step
        if self._adapts:
            return step in range(
                self._steps - 1, self._steps - 1 - window, -math.ceil(window / _MOST_REPLAYS)
            )
        return step >= self._steps - window

    def look(self) -> Found:
        watch, replays = self.watch, self.watch.replays
        if self._adapts:
            replays.hold(watch.step, watch.batch)
            exact = replays.ask(self._loss_in_fp32)[0]
            self.measured.lags.add(watch.step, 0.0 if exact is None else watch.loss - exact)
        else:
            self.measured.lags.add(watch.step, _from_rounded_weights(self.subject, self._dtype))
        return ()

    def _loss_in_fp32(self, moment: Moment) -> float | None:
        replayer = self.watch.replays.replayer
        replayed = replayer.run(moment, replayer.fp32)
        return replayed.loss if replayed.sound else None


def _has_fresh_adapters(subject: Subject) -> bool:
    frozen = any(not weights.requires_grad for weights in subject.parallel.parameters.values())
    parts = [local(weights) for weights in _matrices(subject).values() if weights.dim() > 1]
    return subject.ranks.any(frozen and any(part.numel() and not part.any() for part in parts))


def _starts_on_the_grid(subject: Subject, dtype: torch.dtype) -> bool:
    on_grid = total = 0
    for weights in _matrices(subject).values():
        values = sample(local(weights), 256)
        values = values[values != 0]
        on_grid += int((values.to(dtype) == values).sum())
        total += len(values)
    return subject.ranks.any(on_grid > thresholds.ON_THE_GRID_SHARE * total)


def _matrices(subject: Subject) -> dict[str, Tensor]:
    """Autocast rounds these, and leaves the weights of norms alone."""
    whole_model = MODES[subject.spec.precision].autocast is None
    return {
        name: weights
        for name, weights in subject.updated.items()
        if weights.is_floating_point() and (whole_model or weights.dim() > 1)
    }


@torch.no_grad()
def _from_rounded_weights(subject: Subject, dtype: torch.dtype) -> float:
    """To first order: the gradient times what rounding takes from each weight."""
    states = {
        weights: state for optimizer in subject.optimizers for weights, state in optimizer.state.items()
    }
    terms = []
    for name, weights in _matrices(subject).items():
        if weights.grad is None or weights.grad.is_sparse:
            continue
        exact = local(weights)
        if exact.dtype not in HALF:
            rounding = exact.to(dtype) - exact
        elif "compensation" in states.get(weights, ()):  # where Kahan's summation keeps the other digits
            rounding = -local(states[weights]["compensation"])
        else:
            continue
        terms.append((local(weights.grad).float() * rounding).sum() / subject.parallel.copies(name))
    return sum(subject.ranks.gather(sum(read_numbers(terms))))
