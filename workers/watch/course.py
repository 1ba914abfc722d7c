"""A run's latest losses and rates, and whether the next loss breaks out of them."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice, pairwise
from statistics import median

from ..schema import spikes as limits
from ..schema.spikes import Shape, Spike
from ..schema.thresholds import SPIKE_HISTORY, SPIKE_START

_LEVEL, _SCATTER, _RATES = 8, 32, 32  # steps over which each is taken
_BUILDING_UP, _IN_A_ROW = 4, 3  # steps: that may belong to a spike already; that make a rise last
_MEDIAN_STEP = 0.954  # between two draws from a normal distribution, in standard deviations


class Course:
    """It is the same on every rank, as it goes by their common loss alone."""

    def __init__(self) -> None:
        self._losses: deque[float] = deque(maxlen=_SCATTER)
        self._rises: deque[float] = deque(maxlen=SPIKE_HISTORY)  # each over its level
        self._rates: deque[tuple[int, float]] = deque(maxlen=_RATES)
        self._count, self._first, self._level = 0, 0.0, 0.0
        self._best, self._scatter_at_best = math.inf, 0.0
        self.open: Spike | None = None  # until the loss is back, or has stayed away for long
        self._calm = 0
        self._has_collapsed = False
        self.looks = 0  # that its breaks have had
        self.is_signed = False  # as the losses of reinforcement learning are, which may wander

    def break_at(self, step: int, loss: float) -> Spike | None:
        """With no cause yet."""
        if self._count < SPIKE_START or not math.isfinite(loss):
            return None
        level, best, latest = self._level, self._best, [loss, *islice(reversed(self._losses), _IN_A_ROW - 1)]
        lasts = min(latest) - best > max(
            limits.LASTING_OF_THE_LEVEL * abs(best),
            limits.LASTING_OF_THE_FALL * abs(self._first - best),
            limits.OVER_SCATTER * self._scatter_at_best,
        )
        if self.open:
            if loss - self.open.before > limits.GROWN * (self.open.loss - self.open.before):
                return replace(self.open, step=step, loss=loss)
            has_become_a_rise = lasts and self.open.shape == Shape.SPIKE and loss > self.open.before
            return Spike(step, Shape.RISE, self.open.before, loss) if has_become_a_rise else None
        if self._is_a_spike(loss - level):
            return Spike(step, Shape.SPIKE, level, loss)
        if lasts:
            return Spike(step, Shape.RISE, best, loss)
        if (
            not (self._has_collapsed or self.is_signed)
            and max(level, *latest) < limits.VANISHED < self._first
        ):
            return Spike(step, Shape.COLLAPSE, self._first, loss)
        return None

    def _is_a_spike(self, rise: float) -> bool:
        level = self._level
        if rise <= max(limits.OF_THE_LEVEL * abs(level), limits.OF_THE_FALL * abs(self._first - level)):
            return False
        earlier = max(islice(self._rises, len(self._rises) - _BUILDING_UP)) * abs(level)
        return rise > max(limits.OVER_EARLIER_RISES * earlier, limits.OVER_SCATTER * _scatter(self._losses))

    def add(self, step: int, loss: float, rate: float) -> None:
        if not math.isfinite(loss):
            return
        found = self.break_at(step, loss)
        if found and found.shape == Shape.COLLAPSE:
            self._has_collapsed = True
        elif found:
            self.open, self._calm = found, 0
            if found.before and not self.stands_out(found):
                self._rises.append((loss - found.before) / abs(found.before))
        elif self.open:
            self._follow(self.open, step, loss)
        elif self._level:
            self._rises.append((loss - self._level) / abs(self._level))
        else:
            self._rises.append(0.0)
        self._first = self._first if self._count else loss
        self._count, self.is_signed = self._count + 1, self.is_signed or loss < 0
        self._losses.append(loss)
        self._rates.append((step, rate))
        self._level = median(islice(reversed(self._losses), _LEVEL))
        if self._count >= SPIKE_START and self._count % _LEVEL == 0 and self._level < self._best:
            self._best, self._scatter_at_best = self._level, _scatter(self._losses)

    def stands_out(self, spike: Spike) -> bool:
        """Whether it is more than the long tail of a noisy loss."""
        if spike.shape == Shape.COLLAPSE or min(spike.before, *self._losses) <= 0:
            return spike.shape != Shape.COLLAPSE
        return math.log(spike.loss / spike.before) > limits.OVER_LOG_SCATTER * _scatter(
            map(math.log, self._losses)
        )

    def _follow(self, spike: Spike, step: int, loss: float) -> None:
        self._calm = self._calm + 1 if loss - spike.before < limits.GONE * (spike.loss - spike.before) else 0
        if self._calm >= _LEVEL:
            self.open = None
        elif step - spike.step >= SPIKE_HISTORY:  # it has come to stay
            self.open, self._best = None, math.inf

    def rate_jump(self) -> tuple[int, float, float] | None:
        """The first in the latest steps: its step, and the rates before and after. A warm-up makes none."""
        steps, rates = zip(*self._rates, strict=True)
        for index in range(_BUILDING_UP, len(rates)):
            before, after = rates[index - 1], rates[index : index + _IN_A_ROW]
            if max(after) > limits.RATE_JUMP * before and max(after) > 0:
                return steps[index + after.index(max(after))], before, max(after)
        return None


def _scatter(values: Iterable[float]) -> float:
    return median(abs(after - before) for before, after in pairwise(values)) / _MEDIAN_STEP
