"""A trial's summary figures. docs/metrics.md defines each."""

import math
from collections.abc import Iterable
from statistics import median
from typing import Any

from ..workers.schema.modes import FORMATS, MODES
from ..workers.schema.records import Fault, Layer, Measurements
from ..workers.schema.spec import Spec
from ..workers.schema.vocabulary import Kind, Phase
from . import curves, products, stalls, trends
from .curves import Gap

Metrics = dict[str, Any]


def summarise(spec: Spec, measured: Measurements, gap: Gap | None) -> Metrics:
    memory = vars(measured.memory) if measured.memory else {"peak_bytes": None}
    # The first steps pay for allocation and compilation.
    seconds = [value for value in measured.step_seconds if math.isfinite(value)]
    return {
        "step_seconds": median(seconds[len(seconds) // 5 :]) if seconds else None,
        **memory,
        **_losses(measured, gap),
        **_gradients(spec, measured),
        **products.figures(measured),
        **_margins(measured),
        **_overflowed(measured.fault),
        "batch_size": measured.batch_size,
        "trained_parameters": measured.trained_parameters,
        "frozen_parameters": measured.frozen_parameters,
        "fp32_parameters": measured.fp32_parameters,
        **{f"validation_{name}": series.values[-1] for name, series in measured.validation.items()},
    }


def _largest(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _losses(measured: Measurements, gap: Gap | None) -> Metrics:
    losses = measured.losses
    return {
        "first_loss": losses[0] if losses else None,
        "final_loss": curves.final_loss(losses) if losses else None,
        "twin_gap": gap and gap.value,
        "twin_noise": gap and gap.noise,
        "twin_tolerance": gap and gap.tolerance,
        "twin_lag": gap and gap.lag,
        "spike_score": curves.spike_score(losses),
        "nonfinite_losses": sum(not math.isfinite(loss) for loss in losses),
    }


def _gradients(spec: Spec, measured: Measurements) -> Metrics:
    norms = [norm for norm, applied in zip(measured.grad_norms, measured.applied, strict=True) if applied]
    checks, limit = measured.gradient_checks, spec.train.clip_norm or measured.clip_norm
    sizes = [layer.gradient_rms for layer in measured.layers if layer.gradient_rms]
    scaled = MODES[spec.precision].scale_loss and measured.loss_scales
    skipped = measured.watched.skipped if measured.watched else len(measured.applied) - len(norms)
    return {
        "grad_norm": median(norms) if norms else None,
        "clip_rate": sum(limit is not None and norm > limit for norm in norms) / len(norms)
        if norms
        else None,
        "loss_scale": measured.loss_scales[-1] if scaled else None,
        "applied_steps": measured.step_count - skipped,
        "skipped_steps": skipped,
        "nonfinite_gradients": sum(not math.isfinite(norm) for norm in measured.grad_norms),
        "gradient_error": _largest(check.error for check in checks),
        "gradient_sensitivity": _largest(check.sensitivity for check in checks),
        "wrap_error": _largest(check.wrap_error for check in checks),
        "underflow_share": _largest(check.underflow for check in checks),
        "lost_update_share": stalls.mean_lost(measured) if measured.update_checks else None,
        "gradient_rms_over_eps": median(sizes) / measured.adam_eps if sizes and measured.adam_eps else None,
    }


def headroom(layer: Layer) -> float:
    return FORMATS[layer.dtype].largest / layer.activation_max if layer.activation_max else math.inf


def _overflowed(fault: Fault | None) -> Metrics:
    """The probes see only finite values, and so not the activation that left no room at all."""
    in_forward = fault is not None and (fault.kind, fault.phase) == (Kind.OVERFLOW, Phase.FORWARD)
    return {"headroom": 0.0, "headroom_module": fault.module} if fault and in_forward else {}


def _margins(measured: Measurements) -> Metrics:
    layers = {layer.name: layer for layer in measured.layers if layer.activation_max}
    tightest = min(layers.values(), key=headroom, default=None)
    crossings = [
        (step, name)
        for name, series in measured.activation_peaks.items()
        if name in layers and (step := trends.crossing_step(series, FORMATS[layers[name].dtype].largest))
    ]
    step, module = min(crossings, key=lambda crossing: crossing[0], default=(None, None))
    log_z = measured.output_log_z.values
    return {
        "headroom": tightest and headroom(tightest),
        "headroom_module": tightest and tightest.name,
        "overflow_step": step,
        "overflow_module": module,
        "attention_logit": _largest(measured.attention_logits.values),
        "output_log_z": log_z[-1] if log_z else None,
    }
