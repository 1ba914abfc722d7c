"""What a short trial's measurements say of the long run. docs/verdicts.md states the rules."""

import math
from statistics import fmean

from ..workers.schema import thresholds
from ..workers.schema.records import Measurements, Outlook, Rehearsal
from ..workers.schema.spec import Spec, Train
from ..workers.schema.vocabulary import Kind, Phase, Status
from . import trends
from .metrics import Metrics

_POINTS = 40  # of the real run's schedule


def horizon(train: Train) -> int:
    return train.total_steps or thresholds.DEFAULT_TOTAL_STEPS


def outlook_of(spec: Spec, measured: Measurements, metrics: Metrics) -> Outlook | None:
    """The gravest fault that the real run is expected to meet, if it is longer than the trial."""
    if measured.status != Status.FINISHED or horizon(spec.train) <= measured.step_count:
        return None
    for forecast in forecasts(measured, metrics):
        if forecast.step is not None and forecast.step < horizon(spec.train):
            return forecast
    return _stall(measured.rehearsal, spec.train) if measured.rehearsal else None


def forecasts(measured: Measurements, metrics: Metrics) -> list[Outlook]:
    """From steady growth."""
    found = []
    if step := metrics["overflow_step"]:
        module = metrics["overflow_module"]
        message = (
            f"{module or 'The output'} grows steadily, and so overflows at about step {step:,} (predicted)."
        )
        found.append(Outlook(Kind.OVERFLOW, module, message, Phase.FORWARD, step))
    if step := trends.crossing_step(measured.attention_logits, thresholds.LOGIT_DIVERGENCE):
        message = f"Attention logits grow steadily, and pass 1e4 at about step {step:,} (predicted)."
        found.append(Outlook(Kind.DIVERGED, "", message, Phase.FORWARD, step))
    return found


def _stall(rehearsal: Rehearsal, train: Train) -> Outlook | None:
    steps, rates = horizon(train), _rates(train)
    lost = fmean([_lost_at(rehearsal, rate) for rate in rates], weights=rates)
    if lost > thresholds.LOST_IN_THE_LONG_RUN:
        message = (
            f"Once the optimizer has settled, {rehearsal.lost[0]:.0%} of its updates are too small to change "
            f"their weights, and {lost:.0%} over a run in which the rate decays (predicted)."
        )
        return Outlook(Kind.STALLED, rehearsal.module, message)
    shrinkage = -math.expm1(-rehearsal.lost_decay * sum(rates) * steps / len(rates))
    if shrinkage > thresholds.LOST_DECAY:
        message = (
            f"Weight decay is too small to change 16-bit weights. Over {steps:,} steps it would have shrunk "
            f"them by {shrinkage:.0%} (predicted)."
        )
        return Outlook(Kind.STALLED, "", message)
    if rehearsal.stuck_decay * steps >= thresholds.STUCK_MEMORIES:
        message = (
            f"The optimizer's {rehearsal.stuck_state} should decay by {rehearsal.stuck_decay:.2%} a step, "
            "which 16 bits cannot do. It never forgets the early gradients, so later steps are too small "
            "(predicted)."
        )
        return Outlook(Kind.STALLED, "", message, step=round(1 / rehearsal.stuck_decay))
    return None


def _rates(train: Train) -> list[float]:
    """Over the real run, as shares of the peak. Real runs decay, so a constant rate counts as cosine."""
    places = [(index + 0.5) / _POINTS for index in range(_POINTS)]
    if train.schedule == "inverse_sqrt":
        return [
            min(1.0, math.sqrt(max(train.warmup_steps, 1) / (place * horizon(train)))) for place in places
        ]
    return [(1 + math.cos(math.pi * place)) / 2 for place in places]


def _lost_at(rehearsal: Rehearsal, rate: float) -> float:
    halvings = min(-math.log2(rate), len(rehearsal.lost) - 1)
    below, above = rehearsal.lost[math.floor(halvings)], rehearsal.lost[math.ceil(halvings)]
    return below + (above - below) * (halvings % 1)
