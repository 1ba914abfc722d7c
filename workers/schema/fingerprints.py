"""Small marks of a run's steps, by which two runs are compared. docs/compare.md describes them.

Of a batch they hold one checksum. All other figures are sums over weights, or over values made with them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

# What two runs may differ by, over the size of what is compared, and it still be rounding.
LEAST_ROUNDING = 1e-6  # in fp32: about eight spacings
OTHER_ARITHMETIC = 8  # times that, on other hardware or ranks, or in another precision
IN_GRADIENTS = 16  # times that, as they are sums in which much cancels
AFTER_A_NEAR_TIE = 0.02  # in gradients, once rounding can have put a ReLU or a maximum on its other side
IN_MOMENTS = 1e-3  # of which only a few values are sampled
GROWTH = 8  # times the rounding that came before it in the same step
GROSS, GROSS_GROWTH = 0.05, 1000  # the same two, once rounding is in the weights, where it grows
SAME_RATE = 1e-6
SAME_LOSS = 1e-5  # which no other batch would give
# A checkpoint that is not exact belongs to a step if it is this near, over the way to the steps beside it.
NEAR_A_STEP = 0.25

SAMPLED_BUFFERS = 16  # by a Mark
_MOST_MARKS, _KEPT_AT_EACH_END, _MOST_ROUND, _MOST_SAVED = 640, 128, 192, 32


class Mark(NamedTuple):
    """One step. Weights, buffers and the optimizer are sampled as the step found them."""

    step: float
    saved: float  # 1 if the loop asked for its model's state since the step before
    batch: float  # a checksum of this rank's, which the order of the rows does not change
    random: float  # a checksum of the streams that the passes drew from, or 0
    random_after: float
    rate: float
    least_rate: float
    schedule: float  # the steps that a scheduler has taken, where they alone decide the rate; or -1
    settings: float  # a checksum of the optimizers' own
    optimizers: float  # how many the next three cover
    updates: float  # as they count them
    states: float  # how many of the sampled tensors of their state are not zero
    moments: float  # the mean logarithm of those tensors' sizes
    scale: float  # of the loss, or 0
    buffer_count: float
    buffers: float
    weight_size: float
    weights_0: float  # a projection of each of four weights' first values
    weights_1: float
    weights_2: float
    weights_3: float
    loss: float
    grad_norm: float

    @property
    def weights(self) -> tuple[float, ...]:
        return self.weights_0, self.weights_1, self.weights_2, self.weights_3


Sizes = dict[str, tuple[float, float]]  # by name, the root mean square and the mean
INPUT, OUTPUT = "<", ">"  # a module's values are named by it, one of these, and the number of its call


@dataclass(frozen=True)
class Sketch:
    """A step in detail. Each list has a root mean square and a mean for each of its names."""

    step: int
    batch: float  # a checksum of all ranks' batches
    replayed: bool  # its forward pass was seen in a replay
    names: dict[str, list[int]]  # places in `Marks.names`, for weights, buffers, forward and backward
    values: dict[str, list[float]]


@dataclass
class Marks:
    columns: dict[str, list[float]] = field(default_factory=dict)  # by the fields of a Mark
    sketches: list[Sketch] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    end: dict[str, float] = field(default_factory=dict)  # a Mark of what a watched run's last update left
    settings: list[str] = field(default_factory=list)  # each group's, at the first step
    group_of: dict[str, int] = field(default_factory=dict)  # for each weight outside the first group
    modules: dict[str, list[int]] = field(default_factory=dict)  # checksums of its class and its real numbers
    saved_before: int | None = None  # the step that the latest checkpoint would go on with
    first_step: int = 0  # of a watched run that resumes another, as that one counts

    def steps(self) -> Iterator[Mark]:
        return map(Mark._make, zip(*(self.columns.get(name, ()) for name in Mark._fields), strict=False))

    def add(self, mark: Mark) -> None:
        for name, value in zip(Mark._fields, mark, strict=True):
            self.columns.setdefault(name, []).append(value)
        if len(self.columns["step"]) > _MOST_MARKS:
            self._thin()

    def _thin(self) -> None:
        """Keeps both ends, the latest checkpoints, and the round steps that another run will have too."""
        steps = self.columns["step"]
        strides = (factor * 10**power for power in count() for factor in (1, 5))
        stride = next(each for each in strides if steps[-1] / each <= _MOST_ROUND)
        saved = [step for step, is_saved in zip(steps, self.columns["saved"], strict=True) if is_saved]
        wanted = {*steps[:_KEPT_AT_EACH_END], *steps[-_KEPT_AT_EACH_END:]}
        wanted |= {step + offset for step in saved[-_MOST_SAVED:] for offset in (-1, 0, 1)}
        kept = [index for index, step in enumerate(steps) if step in wanted or step % stride == 0]
        self.columns = {name: [values[index] for index in kept] for name, values in self.columns.items()}

    def add_sketch(self, step: int, batch: float, replayed: bool, parts: dict[str, Sizes]) -> None:
        places = {name: index for index, name in enumerate(self.names)}
        names = {part: [places.setdefault(name, len(places)) for name in parts[part]] for part in parts}
        values = {part: [value for pair in parts[part].values() for value in pair] for part in parts}
        self.names = list(places)
        self.sketches.append(Sketch(step, batch, replayed, names, values))

    def sizes(self, sketch: Sketch, part: str) -> Sizes:
        values = iter(sketch.values.get(part, ()))
        return {self.names[place]: (next(values), next(values)) for place in sketch.names.get(part, ())}
