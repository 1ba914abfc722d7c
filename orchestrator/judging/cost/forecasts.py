"""From a traced step to GPU-hours and a price."""

from dataclasses import replace
from typing import Any

from ...definitions import Forecast, Gpu, Sweep, Trial
from ...workers.schema.messages import Prediction
from ...workers.schema.spec import Spec
from . import step_time


def forecast_of(spec: Spec, prediction: Prediction, gpu: Gpu | None) -> Forecast:
    seconds, reason = None, prediction.reason or (step_time.lacks(spec, gpu) if gpu else "")
    waits = False
    if gpu and prediction.workload and not reason:
        seconds = step_time.step_seconds(prediction.workload, spec, gpu)
        at_once = replace(step_time.efficiencies_of(gpu), launch_seconds=0.0)
        waits = step_time.step_seconds(prediction.workload, spec, gpu, at_once) < seconds / 2
    peak = prediction.memory.peak_bytes if prediction.memory else None
    return Forecast(peak, seconds, prediction.batch_size, bool(prediction.assumptions), reason, waits)


def gpu_seconds_a_row(trial: Trial) -> float | None:
    """Predicted, over all ranks. Set-ups are ranked by it, as it needs no `train.total_steps`."""
    forecast = trial.forecast
    if forecast is None or forecast.gpu_step_seconds is None:
        return None
    return forecast.gpu_step_seconds * trial.spec.world_size / (forecast.batch_size or 1)


def cost_metrics(trial: Trial, sweep: Sweep) -> dict[str, Any]:
    """Empty without a `gpu`. All are predicted."""
    if sweep.gpu is None:
        return {}
    seconds, steps = trial.forecast and trial.forecast.gpu_step_seconds, trial.spec.train.total_steps
    hours = seconds * steps * trial.spec.world_size / 3600 if seconds and steps else None
    return {
        "gpu_step_seconds": seconds,
        "gpu_hours": hours,
        "gpu_cost": None if hours is None or sweep.gpu_hour_price is None else hours * sweep.gpu_hour_price,
        "gpu_expected_error": step_time.expected_error(sweep.gpu) if seconds else None,
    }
