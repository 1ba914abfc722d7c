"""Has the ranks replay the current step, where there is room for that."""

import gc
import socket
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..diagnosis import exceptions, room
from ..diagnosis.leaks.study import Study
from ..diagnosis.moment import Moment, StateKeeper
from ..diagnosis.replay import Replayed, Replayer
from ..runtime.paging import Pager
from ..runtime.subject import Subject
from .probe import Unseen

T = TypeVar("T")

_PAGED_SHARE = 0.02  # of a user's run that may go into paged replays of healthy steps, after the first


class Replays:
    """Every rank must call each method. In a trial rank 0 replays all ranks' parts, and else each its own."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self.states, self.replayer = StateKeeper(subject), Replayer(subject)
        self.moment: Moment | None = None
        self.unwrapped: Replayed | None = None  # that moment in the run's own precision, if a probe has it
        self.study: Study | None = None  # of its leaks, which several probes share
        self._held = False
        self._began = self._next_paged = 0.0

    def hold(self, step: int, batch: Any, healthy: bool = True, asked: bool = True) -> None:
        """Keeps the step's moment until `release`, on the ranks that are `asked`. Raises Unseen."""
        if self._held:
            return
        subject, ranks = self._subject, self._subject.ranks
        if not subject.is_live or (healthy and subject.parallel.sharded):  # no rank is meant to hold it all
            asked = ranks.first
        hosts = ranks.gather(socket.gethostname() if asked else None)
        reason, budget = subject.why_not_replayed(batch, healthy), None
        if asked and not reason:
            reason, budget = self._room(hosts.count(hosts[ranks.rank]))
        if reason := next(filter(None, ranks.gather(reason)), ""):
            raise Unseen(reason)
        self._page(budget)
        self._held, self._began = True, time.monotonic()
        self.moment = self.states.moment(step, batch, self.replayer.pager, asked)

    def hold_alone(self, step: int, batch: Any) -> None:
        """For a rank that raised, and so cannot ask the others."""
        reason, budget = self._room(1)
        if reason := self._subject.why_not_replayed(batch, False) or reason:
            raise Unseen(reason)
        self._page(budget)
        self._held, self.moment = True, self.states.moment_alone(step, batch)

    def ask(self, question: Callable[[Moment], T]) -> dict[int, T]:
        """The answer of each rank that holds the moment. Raises Unseen if none has one."""
        answers = dict(enumerate(self._subject.ranks.gather(self.ask_alone(question))))
        given = {rank: each[0] for rank, each in answers.items() if isinstance(each, list)}
        if not given:
            raise next(filter(None, answers.values()), Unseen("No rank replayed the step."))  # type: ignore[misc]
        return given

    def ask_alone(self, question: Callable[[Moment], T]) -> list[T] | Unseen | None:
        try:
            with self.replayer.pager.paging():
                return [question(self.moment)] if self.moment else None
        except Unseen as unseen:
            return Unseen(*unseen.args)  # without its traceback, which holds the replay's tensors
        except Exception as error:
            if exceptions.lacks_room(error):
                return Unseen(f"There was no room for a replay. {exceptions.summary(error)}")
            if not self._subject.is_live:
                raise
            return Unseen(f"The replay met {exceptions.summary(error)}")

    def release(self) -> None:
        held, self._held, self.moment, self.unwrapped, self.study = self._held, False, None, None, None
        if held and self._subject.is_live:
            if self.replayer.pager.budget:
                self._next_paged = self._began + (time.monotonic() - self._began) / _PAGED_SHARE
            self.replayer = Replayer(self._subject)  # her loop may change its model in any way
            gc.collect(1)
            if self._subject.ranks.device.type == "cuda":
                torch.cuda.empty_cache()  # or what the replay left would split the blocks that she needs

    def is_resting(self) -> bool:
        """Whether a paged replay took so long that the next healthy step's is passed over."""
        return self._subject.ranks.any(time.monotonic() < self._next_paged)

    def _room(self, sharers: int) -> tuple[str, int | None]:
        try:
            return "", room.budget_for_a_replay(self._subject, sharers)
        except MemoryError as error:
            return str(error), None

    def _page(self, budget: int | None) -> None:
        if bool(budget) != bool(self.replayer.pager.budget):
            self.replayer = Replayer(self._subject, Pager(budget))
