"""What a probe is. docs/architecture.md shows how to write one."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from ..runtime.conduct import Backward
from ..schema.records import Fault, Finding, Measurements
from .schedules import Pace

if TYPE_CHECKING:
    from .watch import Watch


class At(Enum):
    """When in a step a probe looks."""

    PASSES = auto()  # after the backward pass, whatever came of it
    GRADIENTS = auto()  # the same, but only if loss and gradients are finite
    UPDATE = auto()  # after the update, while the gradients are still there
    END_OF_STEP = auto()


class Unseen(Exception):
    """A probe cannot look. Its check is then skipped, with this reason."""


@dataclass(frozen=True)
class Diagnosis:
    fault: Fault | None = None
    fp32_same_step: bool | None = None  # whether the step is sound when replayed in fp32
    ends_the_run: bool = True  # its values are not finite, or it raised
    rank: int = 0  # that replayed it


Found = Iterable[Fault | Finding | Diagnosis | str]  # a str is a warning


class Probe:
    """Every rank has one, and calls it at the same moments. It keeps its figures in `measured`."""

    check = ""  # its name among a run's checks; none for one that only measures
    pace = Pace.EVERY_STEP
    at = At.GRADIENTS
    looks_back = False  # it needs no gradients, so it can also look when a user's loop has ended

    def __init__(self, watch: "Watch") -> None:
        self.watch, self.subject, self.measured = watch, watch.subject, watch.measured

    def applies(self) -> bool:
        return True

    def is_due(self) -> bool:
        """Asked before each step."""
        return self.watch.is_due(self.pace)

    def wakes_at(self, loss: float) -> bool:
        """One that looks at every step may speak to the other ranks only at such a loss."""
        return False

    def look(self) -> Found:
        """Returns or yields what is wrong. Raises Unseen where it cannot tell."""
        return ()

    def computing(self) -> AbstractContextManager[Any]:
        """Around all passes of a trial's step in which it is due."""
        return nullcontext()

    def forward(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def backward(self, done: Backward) -> AbstractContextManager[Any]:
        """Around each backward pass of a user's loop, in the steps of Pace.CONDUCT."""
        return nullcontext()

    def updating(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def complete(self, measured: Measurements) -> None:
        """Sums up, at a trial's end and whenever a watched run is saved."""

    def state(self) -> dict[str, Any]:
        """Plain data for a checkpoint, under keys of its own."""
        return {}

    def resume(self, state: dict[str, Any]) -> None:
        pass
