"""What goes to the nodes, and what comes back."""

from dataclasses import dataclass, field
from pathlib import Path

from ..workers.schema.messages import Event, Failure, Reply, Request, SearchRequest, TrainRequest
from ..workers.schema.records import Measurements
from ..workers.schema.spec import Spec
from ..workers.schema.vocabulary import Status


@dataclass(eq=False)
class Work:
    spec: Spec
    request: Request = field(default_factory=TrainRequest)
    title: str = ""  # for the display of progress
    urgent: bool = False  # other work waits for it
    attempts: int = 0
    former_ids: list[str] = field(default_factory=list)  # its checkpoints may be in folders of these names

    def __str__(self) -> str:
        spec = self.spec
        return f"{type(self.request).__name__} for {spec.recipe} {spec.precision} seed={spec.seed}"

    @property
    def ranks(self) -> int:
        return self.spec.world_size if isinstance(self.request, TrainRequest | SearchRequest) else 1

    @property
    def folder(self) -> str | None:
        return self.request.folder if isinstance(self.request, TrainRequest) else None

    def former_folders(self) -> list[Path]:
        return [Path(self.folder).with_name(name) for name in self.former_ids] if self.folder else []


@dataclass(frozen=True)
class Outcome:
    reply: Reply
    imported: bool = False  # an inspection got past importing the recipe
    log: str = ""  # the end of what the job printed

    @property
    def lost(self) -> bool:
        return isinstance(self.reply, Failure) and self.reply.lost

    @property
    def raised(self) -> bool:
        return isinstance(self.reply, Measurements) and self.reply.status == Status.ERROR

    @property
    def trouble(self) -> bool:
        """Whether it ended in a way that may leave other ranks waiting."""
        if isinstance(self.reply, Measurements):
            return self.reply.status != Status.FINISHED
        return isinstance(self.reply, Failure)


def no_reply(reason: str, lost: bool = False, out_of_memory: bool = False) -> Outcome:
    return Outcome(Failure(reason, died=True, lost=lost, out_of_memory=out_of_memory))


def most_telling(outcomes: dict[int, Outcome]) -> Outcome:
    """Of the outcomes by rank or by node. When one rank goes, the others only report that it went."""

    def order(outcome: Outcome) -> int:
        reply = outcome.reply
        if isinstance(reply, Failure):
            return 1 if reply.lost else 2
        if not isinstance(reply, Measurements) or reply.status != Status.ERROR:
            return 0
        return 4 if any(word in reply.reason for word in ("gloo", "NCCL", "Dist")) else 3

    # Only rank 0's measurements are whole, so another's count only where it failed.
    telling = [outcome for index, outcome in sorted(outcomes.items()) if index == 0 or outcome.trouble]
    return min(telling or outcomes.values(), key=order)


@dataclass(frozen=True)
class Printed:
    log: str  # the end of what the job has printed so far


News = Event | Printed


@dataclass(frozen=True)
class Started:
    work: Work


@dataclass(frozen=True)
class Progressed:
    work: Work
    events: list[News]


@dataclass(frozen=True)
class Ended:
    work: Work
    outcome: Outcome


Update = Started | Progressed | Ended
