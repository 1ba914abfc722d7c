"""Warnings: what has not broken in the steps that ran, but may in a longer run."""

from collections.abc import Iterator

from ..workers.schema import thresholds
from ..workers.schema.records import Measurements
from ..workers.schema.vocabulary import Status, Verdict
from .case import Judgement
from .metrics import Metrics
from .outlooks import forecasts


def warnings_for(measured: Measurements, judgement: Judgement, metrics: Metrics) -> list[str]:
    return [
        *measured.warnings,
        *(_ahead(measured, judgement, metrics) if measured.status == Status.FINISHED else ()),
    ]


def _ahead(measured: Measurements, judgement: Judgement, metrics: Metrics) -> Iterator[str]:
    if (room := metrics["headroom"]) and room < thresholds.LOW_HEADROOM:
        yield f"{metrics['headroom_module'] or 'The output'} is within {room:.2f}x of its format's limit."
    yield from (forecast.message for forecast in forecasts(measured, metrics))
    if (logit := metrics["attention_logit"]) and logit > thresholds.LOGIT_HARM:
        yield f"Attention logits reach {logit:,.0f}. Published runs suffered near 1e3 and diverged at 1e4."
    log_z = measured.output_log_z.values
    if log_z and abs(log_z[-1]) > abs(log_z[0]) + thresholds.LOG_Z_DRIFT:
        yield f"The output's log Z drifted from {log_z[0]:.3g} to {log_z[-1]:.3g}. A z-loss would hold it."
    if (ratio := metrics["gradient_rms_over_eps"]) and ratio < 1:
        yield f"Most modules' gradient RMS is below Adam's eps ({measured.adam_eps:g}), which damps updates."
    if (scale := metrics["loss_scale"]) and scale < 1:
        yield f"The loss scale fell to {scale:.2g}, so small gradients are being lost."
    if (spikes := metrics["spike_score"]) and spikes > thresholds.SPIKY_SHARE:
        yield f"The loss spiked on {spikes:.0%} of the steps."
    gap = judgement.gap
    if (
        gap
        and judgement.verdict == Verdict.STABLE
        and -gap.value > max(gap.tolerance, thresholds.FAR_BELOW_TWIN * gap.floor)
    ):
        yield f"Its loss ends {-gap.value:.3g} below its twin's, so the runs differ. Run more seeds."
