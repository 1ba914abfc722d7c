"""Results as JSON and CSV. docs/results.md describes both."""

import csv
import io
from typing import Any

from ..definitions import Trial
from ..judging import products
from ..judging.results import Result, Results
from ..store import FORMAT
from ..workers.schema import serial
from ..workers.schema.modes import MODES
from ..workers.schema.quantisations import QUANTISATIONS
from .wording import heading

_FAULT_KEYS = ("kind", "module", "op", "phase", "step", "source", "message")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def labels(trial: Trial) -> dict[str, Any]:
    spec = trial.spec
    return {
        "id": trial.id,
        "recipe": trial.recipe,
        "precision": spec.precision,
        "wrap": trial.wrap,
        "world_size": spec.world_size,
        "seed": spec.seed,
        "settings": trial.settings,
        "device": spec.device,
        "emulated": spec.device == "cpu" and not trial.watched,
    }


def record(result: Result) -> dict[str, Any]:
    measured, mode = result.measured, MODES[result.trial.spec.precision]
    fault = result.judgement.fault
    asked = {
        "weights": mode.weights,
        "compute": mode.compute,
        "optimizer": "float32" if mode.master_weights else mode.weights,
    }
    return labels(result.trial) | {
        "steps": measured.step_count,
        "twin": result.trial.twin,
        "verdict": result.verdict,
        "reason": result.judgement.reason,
        "fault": fault and {key: getattr(fault, key) for key in _FAULT_KEYS},
        "findings": result.findings,
        "spikes": measured.spikes,
        "outlook": result.outlook,
        "checks": [
            {"name": check.name, "state": check.state} | ({"reason": check.reason} if check.reason else {})
            for check in result.checks
        ],
        "ended": result.ended,
        "warnings": result.warnings,
        "losses": measured.losses,
        "metrics": result.metrics,
        "fix": result.fix if result.fix and result.fix.overrides else None,
        "per_step": {
            "grad_norm": measured.grad_norms,
            "loss_scale": measured.loss_scales,
            "lr": measured.learning_rates,
            "applied": measured.applied,
            "seconds": measured.step_seconds,
        },
        "validation": measured.validation,
        "dtypes": {"asked": asked, "used": measured.dtypes},
        "data_source": measured.data_source,
        "hardware": measured.hardware,
        "watched": measured.watched,
        "quantised": measured.quantised
        and {
            "limit": QUANTISATIONS[result.trial.spec.precision].limit,
            "products": measured.quantised.checks,
            "left_out": products.left_out(measured),
        },
    }


def as_json(results: Results) -> str:
    return serial.dumps(
        {
            "format": FORMAT,
            "trials": [record(result) for result in results.finished],
            "recommended": {recipe: result.trial.id for recipe, result in results.recommended.items()},
            "recommendations": [
                {
                    "recipe": each.recipe,
                    "settings": each.settings,
                    "trial": each.result and each.result.trial.id,
                    "tied_with": [result.trial.id for result in each.tied_with],
                }
                for each in results.recommendations
            ],
            "unfinished": [trial.id for trial in results.unfinished],
        }
    )


def flat_row(result: Result) -> dict[str, Any]:
    """One trial with a plain value in every column."""
    fault, fix = result.judgement.fault, result.fix
    row = labels(result.trial)
    row |= {
        key: serial.dumps(v) if isinstance(v, list | dict) else v for key, v in row.pop("settings").items()
    }
    row |= {"steps": result.measured.step_count, "twin": result.trial.twin}
    row |= {"verdict": result.verdict, "reason": result.judgement.reason}
    for key in _FAULT_KEYS:
        row[f"fault_{key}"] = getattr(fault, key, None)
    for key in ("kind", "module", "step", "message"):
        row[f"outlook_{key}"] = getattr(result.outlook, key, None)
    row["findings"] = "; ".join(f"{each.severity}: {heading(each)}" for each in result.findings)
    row["spikes"] = "; ".join(f"step {each.step}: {each.cause}" for each in result.measured.spikes)
    row["skipped_checks"] = " ".join(f"{check.name}: {check.reason}" for check in result.unseen)
    row["ended"] = result.ended
    row["warnings"] = " ".join(result.warnings)
    row["fix_overrides"] = " ".join(fix.overrides) if fix else None
    row["fix_verified"] = fix.verified if fix else None
    return {key: str(v) if isinstance(v, str) else v for key, v in row.items()} | result.metrics  # no enums


def as_csv(results: Results) -> str:
    rows = [flat_row(result) for result in results.finished]
    chosen = {each.result.trial.id for each in results.recommendations if each.result}
    text = io.StringIO()
    writer = csv.DictWriter(text, [*{"id": None} | {key: None for row in rows for key in row}, "recommended"])
    writer.writeheader()
    for row in rows:
        writer.writerow(
            {key: _as_text(value) for key, value in row.items()} | {"recommended": row["id"] in chosen}
        )
    return text.getvalue()


def _as_text(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
