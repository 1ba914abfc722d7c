"""Memory against time for one recipe's set-ups, and which of them no other beats on both."""

import math
from dataclasses import dataclass
from statistics import median

from ...judging.results import Result
from ...workers.schema.vocabulary import Status, Verdict
from ..matrix import Cell
from ..wording import variant
from .advice import variant_name


@dataclass(frozen=True)
class Point:
    id: str
    label: str
    variant: str  # only points of one variant compete
    verdict: str
    has_outlook: bool
    seconds: float
    peak_bytes: int
    on_front: bool
    gpu_hours: float | None = None
    run_steps: int | None = None  # that those are for


@dataclass(frozen=True)
class Tradeoffs:
    per_row: bool  # batches or world sizes differ, so time is that of all devices for one row of a batch
    points: list[Point]  # fastest first


def _measured(result: Result, time: str) -> bool:
    """A trial that stopped at a fault may never have reached its peak."""
    finished = result.measured.status == Status.FINISHED
    return finished and bool(result.metrics[time] and result.metrics["peak_bytes"])


def tradeoffs_of(cells: list[Cell], predicted: bool = False) -> Tradeoffs:
    """With `predicted`, time is that of the sweep's `gpu`."""
    time = "gpu_step_seconds" if predicted else "step_seconds"
    timed = [(cell, found) for cell in cells if (found := [r for r in cell.results if _measured(r, time)])]
    shapes = [
        (results[0].trial.spec.world_size, results[0].metrics["batch_size"] or 1) for _, results in timed
    ]
    per_row = len(set(shapes)) > 1
    placed = [
        (
            median(result.metrics[time] for result in results) * (ranks / rows if per_row else 1),
            max(result.metrics["peak_bytes"] for result in results),
            cell,
        )
        for (cell, results), (ranks, rows) in zip(timed, shapes, strict=True)
    ]
    points = []
    least: dict[str, float] = {}  # by variant, the memory of the last point on its front
    for seconds, peak, cell in sorted(placed, key=lambda place: place[:2]):
        group, has_outlook = variant_name(cell.trial), any(result.outlook for result in cell.results)
        holds = cell.verdict == Verdict.STABLE and all(result.holds for result in cell.results)
        on_front = holds and peak < least.get(group, math.inf)
        if on_front:
            least[group] = peak
        label = f"{cell.trial.spec.precision} {variant(cell.trial)}".strip()
        hours = cell.results[0].metrics["gpu_hours"] if predicted else None
        figures = seconds, peak, on_front, hours, cell.trial.spec.train.total_steps
        points.append(Point(cell.trial.id, label, group, cell.verdict, has_outlook, *figures))
    return Tradeoffs(per_row, points)
