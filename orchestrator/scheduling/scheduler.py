"""Decides what runs next, and tries again what the machinery lost."""

import heapq
import logging
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from itertools import count

from ..definitions import Resources
from .capacity import Capacity
from .work import Ended, Outcome, Progressed, Started, Update, Work, no_reply

_log = logging.getLogger(__name__)

_TICK = 0.25
_TURN = 30.0  # seconds in which no trial of some size started, after which that size goes first
_HELD_UP = 5.0


class Attempt(ABC):
    """One try at one piece of work."""

    def __init__(self, work: Work) -> None:
        self.work, self.created = work, time.monotonic()

    @property
    def is_held_up(self) -> bool:
        """Whether it has several ranks, and is still waiting for room."""
        return False

    @abstractmethod
    def outcome(self) -> Outcome | None:
        """None until it has ended."""

    @abstractmethod
    def close(self) -> None:
        """Frees what it holds."""


class Nodes(ABC):
    """Where attempts run. The defaults are those of a machine that never changes."""

    largest: Capacity | None = None  # with every node that an autoscaler can add, where that is known
    may_grow = False
    patience = 0.0  # seconds to wait for nodes that a trial needs

    @abstractmethod
    def capacity(self) -> Capacity: ...

    def node_ids(self) -> set[str]:
        """Of the nodes that `capacity` last saw."""
        return set()

    @abstractmethod
    def start(self, work: Work, per_node: int) -> Attempt: ...

    @abstractmethod
    def wait(self, seconds: float) -> list[Progressed]:
        """Waits at most so long for news from any attempt, and returns the steps that they reported."""


class Scheduler:
    """The largest trials go first, and small ones take what is left over, until they are due a turn."""

    def __init__(self, nodes: Nodes, resources: Resources) -> None:
        self._nodes, self._resources = nodes, resources
        self._queues: dict[int, list[tuple[bool, int, int, Work]]] = defaultdict(list)  # by number of ranks
        self._order = count()
        self._running: list[Attempt] = []
        self._last_tries: list[Work] = []
        self._short_since: dict[int, float] = {}
        self._passed_over_since: dict[int, float] = {}

    def add(self, work: Work) -> None:
        steps = work.spec.train.step_limit or 2**62
        heapq.heappush(self._queues[work.ranks], (not work.urgent, -steps, next(self._order), work))

    def run(self) -> Iterator[Update | None]:
        while (busy := self._running or any(self._queues.values())) or self._last_tries:
            if not busy:
                self.add(self._last_tries.pop(0))
            updates = self._collect()
            updates += self._dispatch()  # before the caller looks at results, so that no core waits for it
            yield from updates
            if not updates:
                yield None

    def _collect(self) -> list[Update]:
        updates: list[Update] = [*self._nodes.wait(_TICK)] if self._running else []
        for attempt in list(self._running):
            if outcome := attempt.outcome():
                updates += self._end(attempt, outcome)
        return updates

    def _end(self, attempt: Attempt, outcome: Outcome) -> list[Update]:
        self._running.remove(attempt)
        attempt.close()
        _log.debug("Ended %s: %s", attempt.work, getattr(outcome.reply, "reason", "") or "done")
        work = attempt.work
        if not outcome.lost or work.attempts > self._resources.retries:
            return [Ended(work, outcome)]
        if 0 < work.attempts == self._resources.retries:
            # Another trial may be what takes the node's memory, so the last try waits until it can run alone.
            self._last_tries.append(work)
        else:
            work.urgent = True
            self.add(work)
        return []

    def _dispatch(self) -> list[Update]:
        nodes = self._nodes.node_ids()
        capacity = self._nodes.capacity()
        if nodes != self._nodes.node_ids():
            self._lay_out_again(capacity)
        updates = self._give_up(capacity)
        # An autoscaler adds nodes only for work that it sees waiting.
        slots = 2 * capacity.slots + 1 if self._nodes.may_grow else capacity.slots
        spare = slots
        for ranks in self._in_turn():
            fitting = capacity.ranks_per_node(ranks)
            per_node = fitting or self._once_grown(ranks)
            while per_node and self._queues[ranks] and self._has_room(ranks, slots, spare, bool(fitting)):
                updates.append(self._start(heapq.heappop(self._queues[ranks])[-1], per_node))
            if fitting and self._queues[ranks]:  # later sizes get only what this one can never use
                spare = 0 if ranks > slots else spare % ranks
        if not self._running and not updates and any(self._queues.values()):
            time.sleep(_TICK)
        return updates

    def _in_turn(self) -> list[int]:
        """The sizes of trial that may start now, in their order of precedence."""
        now = time.monotonic()
        sizes = [ranks for ranks, queue in self._queues.items() if queue]
        self._passed_over_since = {ranks: self._passed_over_since.get(ranks, now) for ranks in sizes}
        overdue = {ranks for ranks in sizes if now - self._passed_over_since[ranks] > _TURN}
        # Free slots may be scattered over nodes, and would stay so if smaller trials kept taking them.
        held_up = [
            attempt.work.ranks
            for attempt in self._running
            if attempt.is_held_up
            and now - attempt.created > _HELD_UP
            and attempt.work.ranks not in self._short_since
        ]
        sizes = [ranks for ranks in sizes if ranks in overdue or ranks >= max(held_up, default=0)]
        return sorted(
            sizes, key=lambda ranks: (self._passed_over_since[ranks] if ranks in overdue else now, -ranks)
        )

    def _start(self, work: Work, per_node: int) -> Started:
        work.attempts += 1
        self._passed_over_since[work.ranks] = time.monotonic()
        _log.debug("Starting %s, try %d", work, work.attempts)
        self._running.append(self._nodes.start(work, per_node))
        return Started(work)

    def _lay_out_again(self, capacity: Capacity) -> None:
        """What has not begun was laid out for other nodes, which may never be there again."""
        for attempt in list(self._running):
            if attempt.is_held_up and capacity.ranks_per_node(attempt.work.ranks):
                attempt.work.attempts -= 1
                self._end(attempt, no_reply("The nodes changed.", lost=True))

    def _once_grown(self, ranks: int) -> int | None:
        """The ranks on each node once the cluster has grown. Where its nodes are not known, one."""
        if self._nodes.largest:
            return self._nodes.largest.ranks_per_node(ranks)
        return 1 if self._nodes.may_grow else None

    def _has_room(self, ranks: int, slots: int, spare: int, fitting: bool) -> bool:
        sizes = [attempt.work.ranks for attempt in self._running]
        if not fitting:
            return ranks not in sizes
        sizes = [size for size in sizes if size not in self._short_since]
        if ranks > slots:  # its ranks share cores, so it runs alone
            return not sizes
        small = sum(size for size in sizes if size <= ranks)
        return sum(sizes) + ranks <= slots and small + ranks <= spare

    def _give_up(self, capacity: Capacity) -> list[Update]:
        """Ends the work that the cluster has been too small for, for too long."""
        now, updates = time.monotonic(), []
        sizes = {ranks for ranks, queue in self._queues.items() if queue} | {
            a.work.ranks for a in self._running
        }
        short = [ranks for ranks in sizes if capacity.ranks_per_node(ranks) is None]
        for ranks in set(short) - set(self._short_since):
            waiting = f"Waiting up to {self._nodes.patience:g} s for more nodes."
            _log.info("%s %s", capacity.shortfall(ranks), waiting)
        self._short_since = {ranks: self._short_since.get(ranks, now) for ranks in short}
        for ranks, since in self._short_since.items():
            if now - since > self._nodes.patience:
                waited = f"It waited {self._nodes.patience:g} s for more (resources.wait)."
                outcome = no_reply(f"{capacity.shortfall(ranks)} {waited}")
                for attempt in [attempt for attempt in self._running if attempt.work.ranks == ranks]:
                    updates += self._end(attempt, outcome)
                updates += [Ended(entry[-1], outcome) for entry in self._queues.pop(ranks, [])]
        return updates

    def cancel(self) -> None:
        for attempt in self._running:
            attempt.close()
