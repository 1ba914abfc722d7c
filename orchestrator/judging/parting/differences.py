"""What two runs can differ in, and how that is said."""

from dataclasses import dataclass, field
from enum import Enum


class Aspect(Enum):
    """Its public name; and what a checkpoint has lost if a resumed run differs in it, and the cure.

    Of several in one step, the earliest here is named first.
    """

    WEIGHTS = "weights", "some of the weights", "Save the whole state_dict, and load it with strict=True."
    BATCH = (
        "batch",
        "the place in the data",
        "Save the epoch and the batch, and any random state that the loader draws from.",
    )
    BUFFERS = "buffers", "a buffer", "Save the whole state_dict, with every buffer that changes persistent."
    MOMENTS = (
        "optimizer",
        "the optimizer's state, such as Adam's moments",
        "Save and load optimizer.state_dict().",
    )
    SCALE = "optimizer", "the loss scaler", "Save and load scaler.state_dict()."
    RATE = "rate", "the rate's schedule", "Save and load scheduler.state_dict(), or the step that it goes by."
    SETTINGS = "optimizer", "", ""
    RANDOM = (
        "random",
        "the random state",
        "Save and restore that of torch, of CUDA, of NumPy and of Python's random.",
    )
    FORWARD = "forward", "", ""
    BACKWARD = "backward", "", ""

    def __init__(self, what: str, lost: str, cure: str) -> None:
        self.what, self.lost, self.cure = what, lost, cure


@dataclass(frozen=True)
class Difference:
    aspect: Aspect
    message: str
    module: str = ""
    step: int = 0
    in_doubt: bool = False  # more steps of the resumed run may clear it

    @property
    def what(self) -> str:
        return self.aspect.what


@dataclass
class Parting:
    differences: list[Difference] = field(
        default_factory=list
    )  # the first, and others that are not its effect
    steps: int = 0  # that were compared
    rounding_from: int | None = None  # the first step that is not the same to the bit
    resumed: str = ""  # "old" or "new", if that run goes on from a step of the other
    resumed_at: int | None = None
    first_step: int = 0  # of the run that began first, if that too was resumed
    shift: int = 0  # the other run's own number for the resumed run's step 0
    unseen: list[str] = field(default_factory=list)  # what could not be compared, and why

    @property
    def first(self) -> Difference | None:
        return self.differences[0] if self.differences else None


def module_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def by(error: float) -> str:
    return f"by {error:.0%}" if 0.02 <= error < 10 else f"by {error:.1e} of its size"
