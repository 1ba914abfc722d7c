"""One run's fingerprints, and how far two runs' figures may be apart by rounding."""

import math
from dataclasses import dataclass
from statistics import median

from ...workers.schema import fingerprints as limits
from ...workers.schema.fingerprints import Mark, Marks, Sizes
from ...workers.schema.modes import FORMATS, MODES
from ..result import Result


class Run:
    def __init__(self, result: Result) -> None:
        self.marks = marks = result.measured.marks or Marks()
        self.spec, self.watched = result.trial.spec, result.trial.watched
        self.hardware = result.measured.hardware
        self.steps = {int(mark.step): mark for mark in marks.steps()}
        self.end = Mark._make(marks.end.get(name, 0) for name in Mark._fields) if marks.end else None
        self.sketches = {sketch.step: sketch for sketch in marks.sketches}

    def sizes(self, step: float, part: str) -> Sizes:
        sketch = self.sketches.get(int(step))
        return self.marks.sizes(sketch, part) if sketch else {}


@dataclass(frozen=True)
class Rounding:
    weights: float
    passes: float
    same_arithmetic: bool
    same_ranks: bool  # and so the same share of each batch, weight and optimizer on the first of them

    @classmethod
    def between(cls, old: Run, new: Run) -> "Rounding":
        specs = old.spec, new.spec
        modes = [MODES[spec.precision] for spec in specs]
        same_ranks = len({(spec.world_size, spec.wrap.shard) for spec in specs}) == 1
        set_ups = [
            (r.spec.precision, r.spec.train.accumulate, r.spec.train.compile, r.hardware) for r in (old, new)
        ]
        same = same_ranks and set_ups[0] == set_ups[1]
        spacing = max(mode.format.spacing for mode in modes)
        if not same and any(spec.device == "cuda" for spec in specs):  # whose convolutions use TF32
            spacing = max(spacing, FORMATS["tf32"].spacing)
        passes = max(limits.LEAST_ROUNDING, spacing / 2)
        if modes[0] != modes[1] or (not same and passes == limits.LEAST_ROUNDING):
            passes *= limits.OTHER_ARITHMETIC
        weights = max(limits.LEAST_ROUNDING, *(2 * FORMATS[mode.weights].spacing for mode in modes))
        return cls(weights, passes, same, same_ranks)


def apart(one: float, other: float, size: float = 0.0) -> float:
    """Their difference, over `size` or else over the larger. It is 1 where only one is finite."""
    if one == other or not (math.isfinite(one) and math.isfinite(other)):
        return float(math.isfinite(one) != math.isfinite(other))
    return abs(one - other) / (size or max(abs(one), abs(other)))


def errors(old: Sizes, new: Sizes, against_the_typical: bool = False) -> dict[str, float]:
    """For each name that both have. A tensor that is all rounding, or all zeros, gives no size of its own."""
    shared = [name for name in new if name in old and math.isfinite(sum(old[name] + new[name]))]
    sizes = {name: max(old[name][0], new[name][0]) for name in shared}
    least = median(sizes.values()) if against_the_typical and sizes else 0.0
    return {
        name: max(apart(*pair, max(size, least)) for pair in zip(old[name], new[name], strict=True))
        for name, size in sizes.items()
    }
