"""What one trial's run holds, as plain data."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from ..definitions import Sweep, Trial
from ..judging.results import Result
from ..judging.stalls import losses_of_updates
from ..judging.verdicts import VERDICTS
from ..reports.data import flat_row, labels
from ..reports.wording import command_line, place, title
from ..workers.schema.modes import FORMATS
from ..workers.schema.records import Measurements, Step
from ..workers.schema.vocabulary import Severity

Row = dict[str, Any]

SWEEP_KEY = "sweep_id"
_MOST_TWIN_ROWS = 2000


@dataclass(frozen=True)
class Heading:
    """What is known about a run before it starts."""

    id: str
    name: str
    job_type: str
    config: dict[str, Any]


@dataclass(frozen=True)
class Content:
    rows: list[Row] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    alerts: dict[str, str] = field(default_factory=dict)  # by their titles


def sweep_config(sweep: Sweep) -> dict[str, str]:
    return {SWEEP_KEY: sweep.id}


def heading_of(sweep: Sweep, trial: Trial) -> Heading:
    config = labels(trial)
    config |= config.pop("settings")
    config |= {"trial": config.pop("id"), "twin": trial.twin} | sweep_config(sweep)
    return Heading(f"{sweep.id}-{trial.id}", title(trial), "trial", config)


def step_row(number: int, step: Step) -> Row:
    """A chart drops a non-finite point, so `nonfinite` marks it."""
    finite = math.isfinite(step.loss) and math.isfinite(step.grad_norm)
    row = {"step": number, **vars(step), "applied": int(step.applied), "nonfinite": int(not finite)}
    if math.isnan(row["seconds"]):  # a step that was not timed
        del row["seconds"]
    return row


def validation_row(steps_done: int, values: dict[str, float]) -> Row:
    return {"step": steps_done} | {f"validation/{name}": value for name, value in values.items()}


def content_of(result: Result, twin: Measurements | None) -> Content:
    measured, fault, fix = result.measured, result.judgement.fault, result.fix
    # A run can only be appended to, so what is known last goes last. An error may yet be run again.
    rows = _own_rows(measured)
    if measured.status != "error":
        rows += _probe_rows(measured) + (
            _twin_rows(measured, twin) if twin and twin.status != "error" else []
        )
    tags = [str(result.verdict)]
    if result.emulated:
        tags.append("emulated")
    if result.warnings:
        tags.append("warning")
    tags += [f"skipped:{check.name}" for check in result.unseen]
    if fault:
        tags.append(f"fault:{fault.kind}")
    tags += dict.fromkeys(
        f"finding:{each.kind}" for each in result.findings if each.severity == Severity.FAULT
    )
    if result.outlook:
        tags.append(f"outlook:{result.outlook.kind}")
    if fix:
        tags.append(f"fix:{'verified' if fix.verified else 'unverified'}" if fix.overrides else "fix:none")
    summary = flat_row(result) | {
        "fault": fault and place(fault),
        "outlook": result.outlook and place(result.outlook),
        "fix": fix and (command_line(fix.overrides) or "nothing helped"),
        "data_source": measured.data_source,
    }
    return Content(rows, summary, tags)


def _own_rows(measured: Measurements) -> list[Row]:
    """A row for each stored step n, with the validation that was made after n steps."""
    columns = (measured.grad_norms, measured.loss_scales, measured.learning_rates, measured.applied)
    steps = map(Step, measured.losses, *columns, measured.step_seconds)
    numbers = count(step=measured.watched.stride if measured.watched else 1)
    rows = {number: step_row(number, step) for number, step in zip(numbers, steps, strict=False)}
    for name, series in measured.validation.items():
        for done, value in zip(series.steps, series.values, strict=True):
            rows[done] = rows.get(done, {}) | validation_row(done, {name: value})
    return list(rows.values())


def _twin_rows(measured: Measurements, twin: Measurements) -> list[Row]:
    pairs = list(enumerate(zip(measured.losses, twin.losses, strict=False)))
    stride = math.ceil(len(pairs) / _MOST_TWIN_ROWS) or 1
    return [
        {"step": step, "twin/loss": theirs, "twin/gap": own - theirs}
        for step, (own, theirs) in pairs[::stride]
    ]


def _probe_rows(measured: Measurements) -> list[Row]:
    rows: dict[int, Row] = defaultdict(dict)
    limits = {layer.name: FORMATS[layer.dtype].largest for layer in measured.layers}
    for name, series in measured.activation_peaks.items():
        for step, peak in zip(series.steps, series.values, strict=True):
            if peak and name in limits:
                rows[step]["probe/headroom"] = min(
                    rows[step].get("probe/headroom", math.inf), limits[name] / peak
                )
    for name, series in (("attention_logit", measured.attention_logits), ("log_z", measured.output_log_z)):
        for step, value in zip(series.steps, series.values, strict=True):
            rows[step][f"probe/{name}"] = value
    for check in losses_of_updates(measured):
        rows[check.step]["probe/lost_updates"] = check.lost
    return [{"step": step} | rows[step] for step in sorted(rows)]


def is_our_tag(tag: str) -> bool:
    """Others were added by a person, and stay when a run is published again."""
    return tag in (*VERDICTS, "emulated", "warning", "summary") or tag.startswith(
        ("fault:", "finding:", "skipped:", "outlook:", "fix:")
    )
