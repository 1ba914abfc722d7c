"""Decides what runs next, and tries again what the machinery lost."""

import heapq
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import count

import ray

from ..sweep import Resources
from .attempt import Attempt
from .capacity import Capacity
from .cluster import Cluster
from .supervisor import Share
from .work import Ended, Outcome, Progressed, Started, Update, Work

_TICK = 0.25


class Scheduler:
    """The largest trials go first, so that small ones cannot keep them out; small ones take what is left over."""

    def __init__(
        self, cluster: Cluster, resources: Resources, directory: str, server: Callable[[], str]
    ) -> None:
        self._cluster, self._resources, self._directory, self._server = cluster, resources, directory, server
        self._queues: dict[int, list[tuple[bool, int, int, Work]]] = defaultdict(list)  # by number of ranks
        self._order = count()
        self._running: list[Attempt] = []
        self._short_since: dict[int, float] = {}

    def add(self, work: Work) -> None:
        """May be called while `run` is under way."""
        steps = work.spec.train.step_limit or 2**62
        heapq.heappush(self._queues[work.ranks], (not work.urgent, -steps, next(self._order), work))

    def run(self) -> Iterator[Update | None]:
        """Until nothing is left. Yields None while nothing happens, so that a display can move."""
        while self._running or any(self._queues.values()):
            updates = self._collect()
            updates += self._dispatch()  # before the caller looks at results, so that no core waits for it
            yield from updates or [None]

    def _collect(self) -> list[Update]:
        updates: list[Update] = []
        waiting = {source: attempt for attempt in self._running for source in attempt.waiting}
        if waiting and ray.wait(list(waiting), timeout=_TICK)[0]:
            for ready in ray.wait(list(waiting), num_returns=len(waiting), timeout=0)[0]:
                work = waiting[ready].work
                waiting[ready].read(ready, lambda events, work=work: updates.append(Progressed(work, events)))  # type: ignore[misc]
        for attempt in list(self._running):
            if outcome := attempt.outcome():
                updates += self._end(attempt, outcome)
        return updates

    def _end(self, attempt: Attempt, outcome: Outcome) -> list[Update]:
        self._running.remove(attempt)
        attempt.close()
        if outcome.lost and attempt.work.attempts <= self._resources.retries:
            attempt.work.urgent = True
            self.add(attempt.work)
            return []
        return [Ended(attempt.work, outcome)]

    def _dispatch(self) -> list[Update]:
        capacity = self._cluster.capacity()
        updates = self._give_up(capacity)
        # An autoscaler adds nodes only for work that it sees waiting.
        slots = 2 * capacity.slots + 1 if self._cluster.may_grow else capacity.slots
        spare = slots
        for ranks in sorted((ranks for ranks, queue in self._queues.items() if queue), reverse=True):
            fitting = capacity.ranks_per_node(ranks)
            per_node = fitting or self._once_grown(ranks)
            while per_node and self._queues[ranks] and self._has_room(ranks, slots, spare, bool(fitting)):
                work = heapq.heappop(self._queues[ranks])[-1]
                work.attempts += 1
                share = Share(work, range(0), self._resources, self._directory, self._server())
                self._running.append(Attempt(share, per_node, capacity.demand(per_node), self._cluster.run))
                updates.append(Started(work))
            if fitting and self._queues[ranks]:
                spare = spare % ranks if ranks <= spare else 0 if ranks > slots else spare
        if not self._running and not updates and any(self._queues.values()):
            time.sleep(_TICK)
        return updates

    def _once_grown(self, ranks: int) -> int | None:
        largest = self._cluster.largest
        return largest.ranks_per_node(ranks) if largest else 1 if self._cluster.may_grow else None

    def _has_room(self, ranks: int, slots: int, spare: int, fitting: bool) -> bool:
        sizes = [attempt.work.ranks for attempt in self._running]
        if not fitting:
            return ranks not in sizes
        sizes = [size for size in sizes if size not in self._short_since]
        small = sum(size for size in sizes if size <= ranks)
        return not sizes if ranks > slots else sum(sizes) + ranks <= slots and small + ranks <= spare

    def _give_up(self, capacity: Capacity) -> list[Update]:
        """Ends the work that the cluster has been too small for, for too long."""
        now, updates = time.monotonic(), []
        sizes = {ranks for ranks, queue in self._queues.items() if queue} | {
            a.work.ranks for a in self._running
        }
        short = [ranks for ranks in sizes if capacity.ranks_per_node(ranks) is None]
        self._short_since = {ranks: self._short_since.get(ranks, now) for ranks in short}
        for ranks, since in self._short_since.items():
            if now - since > self._cluster.patience:
                waited = f"It waited {self._cluster.patience:g} s for more (resources.wait)."
                outcome = Outcome(problem=f"{capacity.shortfall(ranks)} {waited}")
                for attempt in [attempt for attempt in self._running if attempt.work.ranks == ranks]:
                    updates += self._end(attempt, outcome)
                updates += [Ended(entry[-1], outcome) for entry in self._queues.pop(ranks, [])]
        return updates

    def cancel(self) -> None:
        for attempt in self._running:
            attempt.close()
