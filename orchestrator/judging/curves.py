"""What one loss curve says by itself, and beside its fp32 twin's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import fmean, median

from ..workers.schema import thresholds
from ..workers.schema.records import Measurements
from ..workers.schema.thresholds import comparison_window
from ..workers.schema.vocabulary import Status


def final_loss(losses: Sequence[float]) -> float:
    return fmean(losses[-comparison_window(len(losses)) :]) if losses else math.nan


def kept_steps(measured: Measurements, first: int = 0) -> range:
    """Those that its curves hold, if it began at step `first`."""
    stride = measured.watched.stride if measured.watched else 1
    return range(first, first + stride * len(measured.losses), stride)


def divergence(measured: Measurements, contested: bool = False) -> str | None:
    """How a run that stayed finite got worse, if it did.

    A `contested` loss is a sum of losses that work against each other, as a GAN's do. It may wander, so
    only a blow-up counts.
    """
    losses = measured.losses
    if len(losses) < 2:
        return None
    window, first = comparison_window(len(losses)), losses[0]
    stretches = [losses[start : start + window] for start in range(0, len(losses) - window + 1, window)]
    last, peak, best = median(losses[-window:]), max(stretches, key=median), min(map(median, stretches))
    # Later batches may just be harder, so the first batch, tried again at the end, has to agree.
    again = measured.first_batch_again
    worse = min(last, again) if again is not None and math.isfinite(again) else last
    if abs(first) < thresholds.LEAST_RISE and worse - first <= min(
        thresholds.LEAST_RISE, thresholds.MANY_TIMES * abs(first)
    ):
        return None  # it began at a minimum, which any update leaves
    positive = min(losses) > 0
    deviations = thresholds.CONFIRMED_DEVIATIONS if again and positive else thresholds.RISE_DEVIATIONS

    def is_above(stretch: Sequence[float], level: float) -> bool:
        if min(stretch) < level:
            return False
        if not positive:
            return median(stretch) - level > deviations * max(_scatter(losses), _swing(losses))
        # Such a loss scatters in proportion to its size.
        noise = deviations * _scatter([math.log(loss) for loss in losses])
        return math.log(median(stretch) / level) > noise or min(stretch) > thresholds.MANY_TIMES * level

    rose, clearly = f"the loss rose from {first:.4g} to {last:.4g}", is_above(losses[-window:], first)
    if worse > thresholds.BLOWN_UP * max(abs(first), 1.0) and (positive or clearly):
        return rose
    if contested or last <= first:
        return None
    if worse > first + thresholds.DIVERGED_RISE * abs(first) and clearly:
        return rose
    if (
        worse > first
        and median(peak) > first + thresholds.EXPLODED_RISE * abs(first)
        and is_above(peak, first)
    ):
        return rose
    fell = first - best > thresholds.DEEP_FALL * abs(first) and is_above([first], best)
    if fell and worse > best + thresholds.FALL_UNDONE * (first - best) and is_above(losses[-window:], best):
        return f"the loss fell to {best:.4g}, and then rose to {last:.4g}"
    return None


def _scatter(losses: Sequence[float]) -> float:
    """The standard error of the rise from the first loss to the median of the last window."""
    window, bends = comparison_window(len(losses)), [abs(bend) for bend in _bends(losses)]
    if not bends:
        return math.inf
    # The median leaves out the few bends at which a real rise begins. That of |N(0, 6)| is 1.65.
    near = max(window, thresholds.SCATTER_STEPS)
    at_start, at_end = median(bends[:near]) / 1.65, median(bends[-near:]) / 1.65
    error = math.hypot(at_start, at_end * math.sqrt(math.pi / 2 / window))
    return error * (1 + thresholds.FEW_STEPS / len(bends))


def _bends(losses: Sequence[float]) -> list[float]:
    """Second differences, which leave the trend out, and have six times the variance of one batch's loss."""
    return [a - 2 * b + c for a, b, c in zip(losses, losses[1:], losses[2:], strict=False)]


def _swing(losses: Sequence[float]) -> float:
    """How far a loss that keeps changing sign goes below zero. It may go as far above, however slowly."""
    if sum((a < 0) != (b < 0) for a, b in pairwise(losses)) < thresholds.SIGN_CHANGES:
        return 0.0
    return math.hypot(*(below := [loss for loss in losses if loss < 0])) / math.sqrt(len(below))


@dataclass(frozen=True)
class Gap:
    """By how much a trial's final loss is above its twin's."""

    value: float
    floor: float
    noise: float | None  # root mean square of the same gap between fp32 runs
    progress: float  # how far the twin's loss fell
    lag: float = 0.0  # the part of it that fades, as it is due to weights that started on a 16-bit grid

    @property
    def lasting(self) -> float:
        return self.value - self.lag

    @property
    def tolerance(self) -> float:
        return max(self.floor, thresholds.NOISE_MULTIPLE * (self.noise or 0.0))


def gap(measured: Measurements, twin: Measurements, replicas: Sequence[Measurements]) -> Gap | None:
    steps = min(len(measured.losses), len(twin.losses))
    if not steps:
        return None
    losses, expected = measured.losses[:steps], twin.losses[:steps]
    value = final_loss(losses) - final_loss(expected)
    # A skipped step leaves a trial one update behind on the same batches, or level on other batches.
    # Neither view is fair alone, so the trial is worse only if it is so in both.
    updated = [loss for loss, applied in zip(losses, measured.applied, strict=False) if applied]
    if updated and len(updated) < steps:
        level = final_loss(updated) - final_loss(expected[: len(updated)])
        luck = thresholds.NOISE_MULTIPLE * _batch_luck(expected, steps - len(updated))
        value = median([value, math.copysign(max(0.0, abs(level) - luck), level), 0.0])
    progress = max(0.0, expected[0] - final_loss(expected))
    whole = [run for run in replicas if run.status == Status.FINISHED and len(run.losses) >= steps]
    others = [final_loss(run.losses[:steps]) - final_loss(expected) for run in whole]
    lag = median([0.0, fmean(measured.lags.values or [0.0]), max(value, 0.0)])
    return Gap(
        value, thresholds.FLOOR_SHARE * (abs(final_loss(expected)) + progress), _spread(others), progress, lag
    )


def held_out_gap(measured: Measurements, twin: Measurements, replicas: Sequence[Measurements]) -> Gap | None:
    """The same for the last held-out loss. None unless both runs have one after the same steps."""
    own, expected = measured.validation.get("loss"), twin.validation.get("loss")
    if (
        not own
        or not expected
        or own.steps[-1] != expected.steps[-1]
        or not math.isfinite(expected.values[-1])
    ):
        return None
    final = expected.values[-1]
    progress = max(0.0, expected.values[0] - final)
    others = [run.validation["loss"].values[-1] - final for run in replicas if "loss" in run.validation]
    value = own.values[-1] - final if math.isfinite(own.values[-1]) else math.inf
    # A run that skipped steps is behind by them, and its weights by their lag.
    behind = progress * measured.applied.count(False) / len(measured.applied) + fmean(
        measured.lags.values or [0]
    )
    floor = thresholds.HELD_OUT_FLOOR_SHARE * (abs(final) + progress)
    return Gap(value, floor, _spread(others), progress, median([0.0, behind, max(value, 0.0)]))


def _spread(gaps: list[float]) -> float | None:
    return math.sqrt(fmean(value**2 for value in gaps)) if gaps else None


def parting_step(measured: Measurements, twin: Measurements, tolerance: float) -> int:
    """The step from which the mean gap over a window stays above the tolerance, to the end."""
    gaps = [own - theirs for own, theirs in zip(measured.losses, twin.losses, strict=False)]
    window = comparison_window(len(gaps))
    totals = [0.0, *accumulate(gaps)]
    for start in range(len(gaps) - window, -1, -1):
        if totals[start + window] - totals[start] <= tolerance * window:
            return min(start + 1 + window // 2, len(gaps) - 1)
    return 0


def _batch_luck(losses: Sequence[float], shift: int) -> float:
    """The standard error of the gap between two final losses whose windows lie `shift` batches apart."""
    window = comparison_window(len(losses))
    bends = [bend**2 for bend in _bends(losses[-max(2 * window, 8) :])]
    return math.sqrt(fmean(bends) / 6 * 2 * min(shift, window)) / window if bends else 0.0


def spike_score(values: Sequence[float]) -> float | None:
    """OLMo's rule, from the 16th step on. A non-finite value is a spike. None for a shorter run."""
    history, least = thresholds.SPIKE_HISTORY, thresholds.SPIKE_START
    if len(values) <= least:
        return None
    spikes, total, squares = 0, 0.0, 0.0
    recent: list[float] = []
    for index, value in enumerate(values):
        if not math.isfinite(value):
            spikes += index >= least
            continue
        if index >= least and recent:
            count = min(len(recent), history)
            mean = total / count
            spread = math.sqrt(max(squares / count - mean * mean, (1e-6 * mean) ** 2))
            spikes += value > mean + thresholds.SPIKE_DEVIATIONS * spread
        recent.append(value)
        leaving = recent[-history - 1] if len(recent) > history else 0.0
        total, squares = total + value - leaving, squares + value * value - leaving * leaving
    return spikes / (len(values) - least)
