"""What the page's script needs to show one trial."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import sub
from typing import Any

from ...definitions import Fix, Trial
from ...judging import products
from ...judging.curves import kept_steps
from ...judging.outlooks import horizon
from ...judging.results import Result, Results
from ...judging.stalls import losses_of_updates
from ...workers.schema.modes import MODES
from ...workers.schema.quantisations import QUANTISATIONS
from ...workers.schema.records import Layer
from ...workers.schema.thresholds import comparison_window
from ...workers.schema.vocabulary import Ended, Status, Verdict
from ..costs import amount
from ..explanation import account_of, heading_of
from ..matrix import UNFINISHED
from ..wording import command_line, duration, heading, place, size, skipped_checks, title
from . import series

_LEAST_LOST_SHOWN = 0.05


def _times(ratio: float) -> str:
    return "ample" if ratio >= 1e6 else f"{ratio:,.0f}x" if ratio >= 100 else f"{ratio:.3g}x"


def _share(value: float) -> str:
    return f"{100 * value:.3g}%"


@dataclass(frozen=True)
class Figure:
    label: str
    written: Callable[[Any], str]
    meaning: str = ""  # where the label does not say it


FIGURES = {
    "peak_bytes": Figure("Peak memory", size, "The most that the fullest rank's tensors took on its device."),
    "step_seconds": Figure("Step time", duration),
    "gpu_step_seconds": Figure(
        "GPU step time (predicted)", duration, "For the sweep's gpu, from a traced step."
    ),
    "gpu_hours": Figure("GPU-hours (predicted)", amount, "For a run of train.total_steps, on all its ranks."),
    "gpu_cost": Figure("Price (predicted)", amount, "Those hours at gpu_hour_price."),
    "final_loss": Figure("Final loss", "{:.4g}".format, "The mean loss of the last steps."),
    "twin_gap": Figure(
        "Gap to twin",
        "{:+.2g}".format,
        "The final loss minus that of its twin, the same trial in fp32 or, for 8 and 4 bits, in bf16-mixed.",
    ),
    "twin_tolerance": Figure("Gap allowed", "{:.2g}".format, "The largest gap that counts as stable."),
    "parted_at": Figure(
        "Parts from twin", "step {:,}".format, "The step from which its loss stays above its twin's."
    ),
    "gradient_error": Figure(
        "Gradient error", _share, "How far the gradients were from fp32's, on the same weights and batch."
    ),
    "product_error": Figure(
        "Product error",
        _share,
        "How far the median row of the worst quantised product was from its exact value.",
    ),
    "lost_update_share": Figure(
        "Lost updates", _share, "The share of the weights with a gradient that an update left unchanged."
    ),
    "headroom": Figure(
        "Headroom",
        _times,
        "The format's largest value over the largest activation. At 2x, values overflow once they double.",
    ),
    "overflow_step": Figure(
        "Overflow step (predicted)", "{:,}".format, "When a growing activation would reach its limit."
    ),
    "skipped_steps": Figure(
        "Skipped steps", "{:,}".format, "Steps that the loss scaler dropped, as their gradients overflowed."
    ),
    "lr_sensitivity": Figure(
        "LR sensitivity", "{:.3g}".format, "The mean final loss over the learning rates, less the best one."
    ),
}


def state_of(result: Result) -> str:
    """Its verdict; or that it is stable only so far, or went on after its fault."""
    watched = result.measured.watched
    if (
        watched
        and watched.healed_at is not None
        and result.fix
        and result.fix.plan
        and watched.how != Ended.STOPPED
    ):
        return "healed"
    return "outlook" if result.verdict == Verdict.STABLE and result.outlook else result.verdict


def to_copy(result: Result, results: Results) -> str:
    """Its fix: overrides for a sweep, and a line of Python for a script, which takes none."""
    fix = result.fix
    if fix and fix.plan and result.trial.watched:
        plan = json.dumps(str(results.store.folder.absolute() / fix.plan), ensure_ascii=False)
        return f"import orchestrator; orchestrator.apply_plan(model, {plan})"
    return command_line(fix.overrides) if fix else ""


class Details:
    def __init__(self, results: Results) -> None:
        self._results = results
        self._allowance = series.Allowance.among(len(results.finished))
        self.modules: dict[str, int] = {}  # each name is written once, and then known by its number

    def of(self, trial: Trial) -> dict[str, Any]:
        named = {"title": title(trial), "seed": trial.spec.seed, "precision": trial.spec.precision}
        result = self._results.by_id.get(trial.id)
        if result is None:
            reason = "It has not finished. The same sweep command with the same --out runs it."
            return named | {"verdict": UNFINISHED, "reason": reason}
        measured, fault = result.measured, result.judgement.fault
        shown = named | {
            "verdict": result.verdict,
            "reason": result.judgement.reason,
            "healed": _healed(result),
            "findings": [vars(each) | {"heading": heading(each), "reach": None} for each in result.findings],
            "spikes": [
                {
                    "step": each.step,
                    "heading": heading_of(each),
                    "account": account_of(each),
                    "cure": each.cure,
                }
                for each in measured.spikes
            ],
            "launchBound": bool(trial.forecast and trial.forecast.waits_for_launches),
            "twin": trial.twin,
            "emulated": result.emulated,
            "data": measured.data_source,
            "fault": fault and vars(fault) | {"place": place(fault)},
            "outlook": _outlook(result),
            "log": f"logs/{trial.id}.log" if result.verdict == "error" and not trial.watched else "",
            "unseen": skipped_checks(result.unseen),
            "warnings": result.other_warnings,
            "fix": result.fix and _fix(result.fix, trial) | {"copy": to_copy(result, self._results)},
            "next": self._next_command(result),
            "figures": [_figure(result, metric) for metric in FIGURES],
            "validation": {name: f"{found.values[-1]:.4g}" for name, found in measured.validation.items()},
            "curves": self._curves(result),
            "layers": self._layers(result),
            "quantised": _quantised(result, self._allowance.modules),
        }
        return {key: value for key, value in shown.items() if value or key in named}

    def _next_command(self, result: Result) -> str:
        if result.holds or result.verdict == Verdict.SKIPPED or result.fix:
            return ""
        verb = "fix" if result.needs_fix else "explain"
        return command_line(["orchestrate", verb, str(self._results.store.folder), result.trial.id])

    def _curves(self, result: Result) -> dict[str, Any] | None:
        measured, most = result.measured, self._allowance.points
        if not measured.losses:
            return None
        scaled = MODES[result.trial.spec.precision].scale_loss
        twin, tolerance = self._results.twin_of(result), result.metrics["twin_tolerance"]
        twin_losses = twin.measured.losses if twin else []
        gaps = list(map(sub, measured.losses, twin_losses)) if tolerance else []
        steps = kept_steps(measured)
        stride = steps.step
        return {
            "steps": max(measured.step_count, steps[-1] + 1),
            "stride": stride,
            "partedAt": result.metrics["parted_at"],
            "window": stride * comparison_window(len(measured.losses)),
            "tolerance": tolerance,
            "endsBelow": bool(tolerance and result.metrics["twin_gap"] < -tolerance),
            "loss": series.noisy_curve(steps, measured.losses, most, twin_losses),
            "gap": series.noisy_curve(steps, gaps, most) if gaps else None,
            "gradNorm": series.noisy_curve(steps, measured.grad_norms, most),
            "lossScale": series.curve(steps, measured.loss_scales, most) if scaled else None,
            "lost": _lost_updates(result, most),
        }

    def _layers(self, result: Result) -> dict[str, Any] | None:
        """The twin's activations show how far past the limit a value would have gone."""
        twin, fault = self._results.twin_of(result), result.judgement.fault
        own = {layer.name: layer for layer in result.measured.layers}
        theirs = {layer.name: layer for layer in twin.measured.layers} if twin else {}
        compute = MODES[result.trial.spec.precision].compute
        layers = [own.get(name) or Layer(name, compute) for name in theirs | own]
        if not layers or not (own or fault):
            return None
        named = {fault.module if fault else "", result.metrics["headroom_module"]}
        numbers: list[float] = []
        for layer in series.kept_layers(layers, self._allowance.modules, named):
            in_twin = theirs.get(layer.name)
            numbers += (
                self.modules.setdefault(layer.name, len(self.modules)),
                layer.dtype != compute,
                layer.activation_max or math.nan,
                (in_twin and in_twin.activation_max) or math.nan,
                layer.gradient_rms or math.nan,
                layer.gradient_max or math.nan,
            )
        return {"count": len(layers), "rows": series.packed(numbers)}


def _quantised(result: Result, most: int) -> dict[str, Any] | None:
    """Each quantised layer's worst product, the worst first, and the layers that were left out."""
    if result.measured.quantised is None:
        return None
    worst = sorted(products.worst_by_layer(result.measured).values(), key=lambda check: -check.error)
    return {
        "limit": QUANTISATIONS[result.trial.spec.precision].limit,
        "count": len(worst),
        "rows": [
            [
                one.module,
                products.in_words(one),
                *(round(x, 4) for x in (one.error, one.flushed, one.saturated)),
            ]
            for one in worst[:most]
        ],
        "leftOut": [
            [reason, len(names), names[:most]]
            for reason, names in products.left_out_by_reason(result.measured).items()
        ],
    }


def _healed(result: Result) -> dict[str, int | None] | None:
    watched = result.measured.watched
    return {"step": watched.healed_at} if watched and state_of(result) == "healed" else None


def _outlook(result: Result) -> dict[str, Any] | None:
    if result.outlook is None:
        return None
    within = horizon(result.trial.spec.train)
    return {"place": place(result.outlook), "message": result.outlook.message, "within": within}


def _lost_updates(result: Result, most: int) -> dict[str, Any] | None:
    """None where the optimizer carries its rounding error, or updates fp32 weights and loses little."""
    mode, checks = MODES[result.trial.spec.precision], losses_of_updates(result.measured)
    shares = [check.lost for check in checks]
    updates_16_bits = mode.weights != "float32" and not mode.master_weights
    if not shares or not (updates_16_bits or max(shares) >= _LEAST_LOST_SHOWN):
        return None
    return series.curve([check.step for check in checks], shares, most)


def _figure(result: Result, metric: str) -> str:
    value = result.metrics.get(metric)
    # A trial that stopped at a fault was measured only up to it, and an overflow has no size.
    partial = result.measured.status != Status.FINISHED and metric in ("headroom", "skipped_steps")
    if value is None or partial or (metric in ("skipped_steps", "lost_update_share") and not value):
        return ""
    run = f" for {result.trial.spec.train.total_steps:,} steps" if metric in ("gpu_hours", "gpu_cost") else ""
    return FIGURES[metric].written(value) + run


def _fix(fix: Fix, trial: Trial) -> dict[str, Any]:
    notes = []
    if fix.proof:
        notes.append(fix.proof)
    elif fix.verified:
        seeds = [f"{'its own' if seed == trial.spec.seed else 'a new'} seed, {seed}" for seed in fix.seeds]
        notes.append(" on ".join(["Verified by training again", *filter(None, [", and on ".join(seeds)])]))
    elif fix.overrides:
        notes.append("Not verified by training")
    if fix.fp32_share:
        notes.append(f"{_share(fix.fp32_share)} of the parameters run in fp32")
    if fix.peak_bytes:
        sign = "+" if (fix.extra_bytes or 0) > 0 else ""
        extra = f" ({sign}{size(fix.extra_bytes)})" if fix.extra_bytes else ""
        notes.append(f"peak memory {size(fix.peak_bytes)}{extra}")
    return {
        "plan": fix.plan if trial.watched else None,
        "summary": fix.summary,
        "notes": " · ".join(notes),
        "tried": fix.tried,
    }
