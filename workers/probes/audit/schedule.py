"""Whether the rate's schedule is stepped at the pace that it was built for."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

from torch.optim import Optimizer

from ...runtime.live_objects import scheduler_of
from ...schema import thresholds
from ...schema.records import Finding
from ...schema.vocabulary import Mistake
from ...watch.watch import Watch
from . import Audit

_FEWEST = 4  # updates, from which anything is told
_MOST_AHEAD = 50_000  # steps of a scheduler's copy
_MOST_KEPT = 4096


@dataclass
class _Course:
    """One optimizer's rate, at the steps that were looked at."""

    scheduler: Any
    first_count: int  # the scheduler's, at the first of them
    first_pass: int
    steps: list[int] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    pace: float = 0.0  # the scheduler's steps for each update

    @property
    def updates(self) -> int:
        return self.steps[-1] - self.steps[0] + 1

    def at_most_for(self, rate: float) -> int:
        """For how many updates it has been no higher."""
        start = next((index + 1 for index in reversed(range(len(self.rates))) if self.rates[index] > rate), 0)
        return self.steps[-1] - self.steps[start] + 1 if start < len(self.rates) else 0


class RateSchedule(Audit):
    check, looks_back = Mistake.SCHEDULE, True

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._courses: dict[Optimizer, _Course] = {}

    def updating(self) -> AbstractContextManager[Any]:
        if (optimizer := self.conduct.optimizer) is not None:
            if optimizer not in self._courses:
                scheduler = scheduler_of(optimizer)
                self._courses[optimizer] = _Course(scheduler, _count(scheduler), self.conduct.passes)
            course = self._courses[optimizer]
            if len(course.steps) >= _MOST_KEPT:
                del course.steps[1:-1:2], course.rates[1:-1:2]
            course.steps.append(self.watch.step)
            course.rates.append(_rate(optimizer))
            course.pace = (_count(course.scheduler) - course.first_count) / max(1, course.updates - 1)
        return nullcontext()

    def examine(self) -> Iterator[Finding]:
        for optimizer, course in self._courses.items():
            is_ripe = course.updates >= _FEWEST and (self.watch.last or optimizer is self.conduct.optimizer)
            if is_ripe and (found := self._ends_early(course) or self._never_gets_going(course, optimizer)):
                yield found

    def _found(self, course: _Course, what: str, is_a_fault: bool = True) -> Finding:
        pace, cure = (
            course.pace,
            "Build the schedule for the run's number of updates, and step it once for each.",
        )
        if pace > 1.5:
            what = f"The scheduler is stepped {pace:.3g} times for each update. {what}"
        elif course.scheduler is not None and pace < 0.75:
            often = f"once in {1 / pace:.0f} updates" if pace else f"not once in {course.updates:,} updates"
            what = f"The scheduler was stepped {often}. {what}"
        elif course.scheduler is not None:
            cure = "Step the scheduler as often as it was built for: if it counts epochs, once an epoch."
        return self.finding(what, cure, self.conduct.schedule_line or self.conduct.line, is_a_fault)

    def _ends_early(self, course: _Course) -> Finding | None:
        rates, updates, scheduler = course.rates, course.updates, course.scheduler
        peak, is_fast = max(rates), course.pace > 1.5
        dead, faint = (
            course.at_most_for(share * peak) for share in (thresholds.DEAD_RATE, thresholds.FAINT_RATE)
        )
        if peak and (dead >= max(_FEWEST, updates / 10) or faint >= max(2 * _FEWEST, updates / 2)):
            since = course.steps[-1] - faint + 1
            what = f"The rate fell from {peak:.3g} to {rates[-1]:.2g}, and the run has learnt next to nothing"
            # A decay by epochs, or one that waits for a plateau, may well end very low.
            is_a_fault = not rates[-1] or course.pace > 0.75
            return self._found(course, f"{what} since step {since:,}.", is_a_fault)
        length = getattr(scheduler, "T_max", None)
        if length and _count(scheduler) >= 1.5 * length + 1 and course.pace > 0.75:
            what = (
                f"It was built for {length:,} steps and had {_count(scheduler):,}, so the rate rises again."
            )
            return self._found(course, what)
        if not is_fast:
            return None
        lowest = min(range(rates.index(peak), len(rates)), key=rates.__getitem__)
        after = rates[lowest:]
        fell_smoothly = len(set(rates[: lowest + 1])) > max(_FEWEST, lowest / 2) and rates[lowest] < peak / 2
        ended = f"It reached its end, a rate of {rates[lowest]:.2g}, at step {course.steps[lowest]:,}"
        if fell_smoothly and len(set(after)) == 1 and course.at_most_for(after[0]) >= 0.4 * updates:
            return self._found(course, f"{ended}, and the run goes on at that.")
        rises = len(after) > _FEWEST and after[1] < peak / 4 and all(a < b for a, b in pairwise(after))
        if fell_smoothly and rises and after[0] < peak / 20 and not hasattr(scheduler, "scale_mode"):
            return self._found(course, f"{ended}, and rises again.")
        if round(course.pace) != self.subject.spec.world_size:  # as accelerate does by right
            return self._found(course, "Unless it was built for that, it ends early.", is_a_fault=False)
        return None

    def _never_gets_going(self, course: _Course, optimizer: Optimizer) -> Finding | None:
        scheduler, updates, rate = course.scheduler, course.updates, course.rates[-1]
        if scheduler is None:
            return None
        count, is_slow = _count(scheduler), course.pace <= 0.5
        base = max(
            float(group.get("max_lr", group.get("initial_lr", 0.0))) for group in optimizer.param_groups
        )
        stuck = f"The rate is still {rate:.2g}, in the warm-up to {base:.3g}, so the run hardly learns."
        is_rising = rate < base / 2 and rate == max(course.rates)
        if not (self.watch.last and self.conduct.finished):
            # No warm-up takes so many epochs.
            is_long = (
                count >= 2 and 0 < rate * thresholds.LONGEST_WARM_UP < count * base and rate > course.rates[0]
            )
            return self._found(course, stuck) if is_rising and is_slow and is_long else None
        passes = (self.conduct.passes - course.first_pass) / max(1, updates - 1) * updates
        if course.first_count > 1 or not (is_slow or passes >= 1.5 * updates):
            return None
        ahead = _rates_ahead(scheduler, min(_MOST_AHEAD, round(2 * max(updates, passes))))
        top, end = _first_peak_and_trough(ahead)
        is_smooth, length = len(set(ahead[: end + 1])) > end / 2, count + end
        fits = [unit for unit in (updates, passes) if abs(length - unit) <= 0.1 * unit + 2]
        if is_smooth and fits and count <= 0.6 * length:
            what = f"It was built for {length:,} steps, and had {count:,} in the whole run."
            return self._found(
                course, f"{what} {stuck if is_rising and top else 'The rate never came down.'}"
            )
        if is_slow and is_rising and top:
            is_by_updates = count + top >= 2 * _FEWEST and (end == top or length >= 0.6 * updates)
            return self._found(course, stuck, is_by_updates)
        if count == course.first_count and len(set(ahead[:updates])) > 1 and updates >= 5 * _FEWEST:
            return self._found(course, f"The rate stayed at {rate:.3g}.", is_a_fault=False)
        return None


def _rate(optimizer: Any) -> float:
    return max(float(group.get("lr") or 0.0) for group in optimizer.param_groups)


def _count(scheduler: Any) -> int:
    return int(getattr(scheduler, "last_epoch", 0))


def _first_peak_and_trough(rates: list[float]) -> tuple[int, int]:
    steps = list(enumerate(pairwise(rates)))
    falls = next((index for index, (one, other) in steps if other < one), len(rates) - 1)
    rises = next((index for index, (one, other) in steps[falls:] if other > one), len(rates) - 1)
    top = rates.index(rates[falls])
    return top, rates.index(rates[rises], top)


def _rates_ahead(scheduler: Any, steps: int) -> list[float]:
    """The present rate and the next ones, from a copy. It calls the user's code, so only after a run."""
    groups = [
        {k: v if k == "params" else copy.deepcopy(v) for k, v in g.items()}
        for g in scheduler.optimizer.param_groups
    ]
    optimizer = SimpleNamespace(param_groups=groups, defaults=scheduler.optimizer.defaults, step=None)

    def copied(original: Any) -> Any:
        twin = copy.copy(original)
        twin.optimizer = optimizer
        if hasattr(original, "_schedulers"):
            twin._schedulers = list(map(copied, original._schedulers))
        return twin

    twin, rates = copied(scheduler), [_rate(optimizer)]
    with warnings.catch_warnings(action="ignore"), suppress(Exception):  # some raise at their end
        for _ in range(steps):
            twin.step()
            rates.append(_rate(optimizer))
    return rates
