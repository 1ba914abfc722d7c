"""Predicted memory and cost, as a table or as JSON of the same shape as results."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..definitions import Sweep, Trial
from ..judging.budget import fits, usable_bytes
from ..judging.cost.forecasts import cost_metrics, gpu_seconds_a_row
from ..store import FORMAT
from ..workers.schema import serial
from ..workers.schema.messages import Prediction
from . import costs, wording
from .data import labels
from .table import paragraph

_PARTS = ("peak_bytes", "parameter_bytes", "gradient_bytes", "optimizer_bytes", "activation_bytes")
_MEMORY_HEADING = ("peak", "parameters", "gradients", "optimizer", "activ.")


@dataclass(frozen=True)
class Row:
    trial: Trial
    prediction: Prediction
    sweep: Sweep

    @property
    def fits(self) -> bool | None:
        return fits(self.prediction, self.sweep.memory)

    @property
    def reason(self) -> str:
        return self.trial.forecast.reason if self.trial.forecast else self.prediction.reason

    @cached_property
    def metrics(self) -> dict[str, Any]:
        predicted, spec = self.prediction, self.trial.spec
        rows, parts = predicted.batch_size, spec.world_size * spec.train.accumulate
        return {
            **{name: getattr(predicted.memory, name, None) for name in _PARTS},
            "logit_bytes": predicted.logit_bytes,
            "batch_size": rows,
            "largest_batch": predicted.largest_batch,
            "micro_batch": rows and rows // parts,
            "accumulate": spec.train.accumulate,
            **cost_metrics(self.trial, self.sweep),
        }

    @property
    def rank(self) -> tuple[Any, ...]:
        """Those that fit come first: by GPU time, or without a `gpu` by memory."""
        cost = gpu_seconds_a_row(self.trial) if self.sweep.gpu else self.metrics["peak_bytes"]
        return bool(self.reason), self.fits is False, cost or math.inf


@dataclass(frozen=True)
class Plan:
    sweep: Sweep
    rows: list[Row]  # in the grid's order
    ranked: bool = False  # whether they are all of one model, so that they compete
    proof: list[str] = field(default_factory=list)  # the command that tries them

    @property
    def shown(self) -> list[Row]:
        return sorted(self.rows, key=lambda row: row.rank) if self.ranked else self.rows

    @property
    def cheapest(self) -> Row | None:
        usable = (row for row in self.shown if not row.reason and row.fits is not False)
        return next(usable, None) if self.ranked else None


def plan_json(plan: Plan) -> str:
    def record(row: Row) -> dict[str, Any]:
        untrained: dict[str, Any] = {
            "steps": 0,
            "twin": row.trial.twin,
            "verdict": None,
            "fault": None,
            "warnings": row.prediction.assumptions,
            "losses": [],
        }
        found = {"reason": row.reason, "metrics": row.metrics, "fix": None, "fits": row.fits}
        return labels(row.trial) | untrained | found | {"predicted": True}

    budget, gpu = plan.sweep.memory, plan.sweep.gpu
    return serial.dumps(
        {
            "format": FORMAT,
            "trials": [record(row) for row in plan.shown],
            "recommended": {},  # nothing has been proven
            "memory": budget,
            "usable_memory": budget and usable_bytes(budget),
            "gpu": gpu and gpu.name,
            "cheapest": plan.cheapest and plan.cheapest.trial.id,
            "prove_with": wording.command_line(plan.proof) or None,
        }
    )


def row_in_brief(row: Row) -> str:
    figures = [wording.size(row.metrics["peak_bytes"])]
    if row.sweep.gpu:
        figures.append(wording.duration(row.metrics["gpu_step_seconds"]))
    return paragraph(f"predicted {_cells(figures, 8)}  {_name(row)}", rest=" " * 28)


def plan_table(plan: Plan) -> str:
    parts = [_cost_table(plan) if plan.sweep.gpu else "", _memory_table(plan), *map(paragraph, _notes(plan))]
    if plan.proof and (plan.ranked or plan.sweep.gpu):
        what = "the first" if plan.ranked else "them"
        parts.append(f"Their stability is unproven. To prove {what}:\n  {wording.command_line(plan.proof)}")
    return "\n\n".join(filter(None, parts))


def _cells(cells: list[str], width: int = 11) -> str:
    return "".join(f"{cell:>{width}}" for cell in cells)


def _name(row: Row) -> str:
    """Short, for a plan of one recipe. Several recipes need their names."""
    if len({trial.recipe for trial in row.sweep.trials}) > 1:
        return wording.title(row.trial)
    return f"{row.trial.spec.precision} {wording.variant(row.trial)}".strip()


def _cost_table(plan: Plan) -> str:
    assert plan.sweep.gpu
    heading = ["step", "GPU-hours", "price", "peak", "fits", "rows x acc"]
    lines = [paragraph(f"Cost, {costs.label(plan.sweep.gpu)}"), _cells(heading)]
    for row in plan.shown:
        metrics = row.metrics
        lines.append(paragraph(_name(row), rest="    "))
        if row.reason:
            lines.append(paragraph(f"No prediction. {row.reason}", "    "))
            continue
        cells = [wording.duration(metrics["gpu_step_seconds"]), costs.amount(metrics["gpu_hours"])]
        cells += [costs.amount(metrics["gpu_cost"]), wording.size(metrics["peak_bytes"])]
        cells += ["yes" if row.fits else "no", f"{metrics['micro_batch'] or '-'} x {metrics['accumulate']}"]
        lines.append(_cells(cells))
    return "\n".join(lines)


def _memory_table(plan: Plan) -> str:
    """With a cost table above it, a ranked plan repeats only the set-ups that fit."""
    rows, budget = plan.shown, plan.sweep.memory
    if plan.ranked and plan.sweep.gpu:
        rows = [row for row in rows if row.fits] or rows
    with_largest = any(row.prediction.largest_batch is not None for row in rows)
    with_logits = plan.ranked or bool(plan.sweep.gpu)
    with_fits = bool(budget) and not (plan.sweep.gpu and with_largest)
    width = 11 if not (with_logits and with_fits and with_largest) else 10
    heading = [*_MEMORY_HEADING, *_only(with_logits, "logits"), *_only(with_fits, "fits")]
    lines = ["Predicted memory on each rank", _cells([*heading, *_only(with_largest, "max batch")], width)]
    for row in rows:
        predicted = row.prediction
        batch = f" (batch {predicted.batch_size})" if predicted.batch_size else ""
        lines.append(
            paragraph((_name(row) if plan.ranked else wording.title(row.trial)) + batch, rest="    ")
        )
        if predicted.memory is None:
            lines.append(paragraph(f"No prediction. {predicted.reason}", "    "))
            continue
        cells = [wording.size(getattr(predicted.memory, name)) for name in _PARTS]
        cells += _only(with_logits, wording.size(predicted.logit_bytes))
        cells += _only(with_fits, "yes" if row.fits else "no")
        cells += _only(with_largest, f"{predicted.largest_batch:,}" if predicted.largest_batch else "none")
        lines.append(_cells(cells, width))
    return "\n".join(lines)


def _only(wanted: bool, cell: str) -> list[str]:
    return [cell] if wanted else []


def _notes(plan: Plan) -> Iterator[str]:
    sweep = plan.sweep
    note = "These are tensors alone, for the longest of the first batches; "
    note += "activ. is what the forward pass keeps."
    if sweep.memory:
        note += (
            f" Of {wording.size(sweep.memory)}, {wording.size(usable_bytes(sweep.memory))} count as usable:"
        )
        note += " the rest is a margin for the allocator, CUDA and NCCL."
    yield note
    yield from dict.fromkeys(text for row in plan.rows for text in row.prediction.assumptions)
    if plan.ranked and any(row.trial.spec.train.accumulate > 1 for row in plan.rows):
        yield "Micro-batches change a loss that sets rows against each other, as a contrastive one does."
    if sweep.gpu and any(trial.spec.train.total_steps is None for trial in sweep.trials):
        yield "For GPU-hours set train.total_steps, and for a price gpu_hour_price too."
    if plan.ranked and not sweep.gpu:
        yield "To rank these by cost, name a GPU, as in gpu=h100."
    if plan.ranked and plan.cheapest is None and any(row.fits is False for row in plan.rows):
        yield "None fits. Try more ranks, shorter rows, or wrap=fsdp-offload wrap.checkpoint=true."
