"""What a command may ask of the place where its jobs run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, Self

from ..definitions import Machine, Sweep
from .scheduler import Nodes, Scheduler
from .work import Ended, Outcome, Update, Work

Follow = Callable[[Iterable[Update | None]], Iterable[Update | None]]  # sees the updates, and hands them on


class Executor(ABC):
    """Starts its processes as late as can be, and ends them when it is closed."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._cleanup = ExitStack()
        self._scheduler: Scheduler | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    @abstractmethod
    def survey(self) -> tuple[Machine, dict[str, str]]:
        """Returns the kind of device, and the digests that only a cluster knows."""

    @abstractmethod
    def require_room(self, ranks: int) -> None:
        """Raises InputError unless a trial of so many ranks can run."""

    @abstractmethod
    def _start_nodes(self) -> Nodes: ...

    def start(self) -> Scheduler:
        """Does now what the first `add` would."""
        if self._scheduler is None:
            self._scheduler = Scheduler(self._start_nodes(), self._sweep.resources)
            self._cleanup.callback(self._scheduler.cancel)
        return self._scheduler

    def add(self, work: Work) -> None:
        """Queues the work. May be called while `run` is under way."""
        self.start().add(work)

    def run(self) -> Iterator[Update | None]:
        """Runs until nothing is left. Yields None while nothing happens, so that a display can move."""
        if self._scheduler:
            yield from self._scheduler.run()

    def close(self) -> None:
        self._cleanup.close()

    def run_all(self, works: list[Work], follow: Follow = iter) -> Iterator[tuple[Work, Outcome]]:
        """Yields each one's outcome, in the order in which they end."""
        for work in works:
            self.add(work)
        for update in follow(self.run()):
            if isinstance(update, Ended):
                yield update.work, update.outcome

    def inspect(self, works: list[Work], follow: Follow) -> list[tuple[Work, Outcome]]:
        """Runs the looks that precede all trials. It may start up meanwhile."""
        outcomes = dict(self.run_all(works, follow))
        return [(work, outcomes[work]) for work in works]
