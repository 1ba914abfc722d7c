"""A jump or a collapse of the loss, and its cause. docs/spikes.md gives the rules."""

from dataclasses import dataclass, field
from enum import StrEnum, auto

# When a loss counts as a spike. All must hold, and were set so that simulated noise does not pass.
OVER_EARLIER_RISES = 4  # times the largest of the steps before
OVER_SCATTER = 8  # standard deviations
OF_THE_LEVEL, OF_THE_FALL = 0.25, 0.01  # of the loss before it; of how far that had come down
# Hard batches come with heavy tails. So a spike in the data, or one with no cause, must also stand this many
# standard deviations of the logarithm above its level.
OVER_LOG_SCATTER = 5
GROWN = 2  # times as high, at which a spike with no cause so far is looked into again
LASTING_OF_THE_LEVEL, LASTING_OF_THE_FALL = 0.5, 0.25  # the same for a slow rise, from the best so far
VANISHED = 1e-7  # a mean cross-entropy at which fp32's softmax gives most rows exactly 1

# When a cause counts.
GONE = 0.25  # of the rise, that is left in a replay without the cause
RATE_JUMP = 2.5  # times, within three steps
LAG, LAG_EXPLAINS = 2, 0.1  # a gradient over the root of its second moment; of the rise, in the last update
LARGE_LOGIT, LOGIT_GROWTH = 100, 10  # from which attention is all but one-hot; times the first look
FITTED, SATURATED = 1e-4, 0.25  # the loss before the spike; of the rows


class Shape(StrEnum):
    SPIKE = auto()
    RISE = auto()  # a slow one, that lasts
    COLLAPSE = auto()  # to zero


class Cause(StrEnum):
    ROWS = auto()
    BATCH = auto()
    PRECISION = auto()
    RATE = auto()
    ATTENTION_LOGITS = auto()
    SOFTMAX = auto()
    SECOND_MOMENT = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Spike:
    step: int
    shape: Shape = Shape.SPIKE
    before: float = 0.0  # the level that the loss left
    loss: float = 0.0
    cause: Cause = Cause.UNKNOWN
    message: str = ""  # what was measured
    cure: str = ""
    module: str = ""
    rows: list[int] = field(default_factory=list)
