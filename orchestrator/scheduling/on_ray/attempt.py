"""One try at one piece of work: a Ray task on each node that it spans."""

import time
from dataclasses import replace
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from ..scheduler import Attempt
from ..supervisor import Share
from ..work import News, Outcome, most_telling, no_reply
from . import remote

# Ray would retry a crashed task unasked, and end a worker after each GPU task.
_run_share = ray.remote(max_retries=0, max_calls=0, num_returns="streaming")(remote.run_share)
_find_seat = ray.remote(num_cpus=0, max_retries=0, max_calls=0)(remote.find_seat)
_SILENT_NODE = 45.0  # Ray needs about this long to declare a node dead, which another's error may stem from
_OTHER_SHARES = 3.0


class RayAttempt(Attempt):
    def __init__(
        self, share: Share, per_node: int, demand: dict[str, float], run: str, homes: list[str]
    ) -> None:
        """`homes`, unless empty, names the node for each share."""
        super().__init__(share.work)
        self._share, self._run, self._homes, self._begun = share, run, homes, False
        self._per_node, self._demand = per_node, demand
        self._nodes = self.work.ranks // per_node
        self._outcomes: dict[int, Outcome] = {}
        self._deadline = float("inf")
        self.waiting: dict[Any, int] = {}  # what to wait on, and the share that it speaks for
        self._seats: dict[int, remote.Seat] = {}
        self._group = None
        if self._nodes > 1:
            labels = [{"ray.io/node-id": home} for home in homes]
            self._group = placement_group([demand] * self._nodes, bundle_label_selector=labels or None)
            for index in range(self._nodes):  # these tasks start once every node is reserved
                options = {"num_gpus": demand.get("GPU", 0)} | self._placed(index)
                self.waiting[_find_seat.options(**options).remote()] = index
        else:
            self._launch()

    @property
    def is_held_up(self) -> bool:
        return self.work.ranks > 1 and not self._begun

    def _placed(self, index: int) -> dict[str, Any]:
        if self._group:
            return {"scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, index)}
        if self._homes:  # soft: anywhere, should that node have gone
            return {"scheduling_strategy": NodeAffinitySchedulingStrategy(self._homes[0], soft=True)}
        return {}

    def _launch(self) -> None:
        custom = {name: amount for name, amount in self._demand.items() if name not in ("CPU", "GPU")}
        reserved = {
            "num_cpus": self._demand["CPU"],
            "num_gpus": self._demand.get("GPU", 0),
            "resources": custom,
        }
        for index in range(self._nodes):
            ranks = range(index * self._per_node, (index + 1) * self._per_node)
            share = replace(self._share, ranks=ranks)
            if seats := self._seats:
                beside = [seat for seat in seats.values() if seat.node_id == seats[index].node_id]
                cards = [card for seat in beside for card in seat.cards]
                share = replace(share, rendezvous=seats[0].free_address, cards_on_node=cards)
            task = _run_share.options(**reserved, **self._placed(index)).remote(share, self._run)
            self.waiting[task] = index

    def read(self, ready: Any) -> list[News]:
        """Takes what one of its tasks has sent, and returns the events in it."""
        index, self._begun = self.waiting[ready], True
        is_a_share = isinstance(ready, ray.ObjectRefGenerator)
        try:
            answer = ray.get(next(ready) if is_a_share else ready)
        except StopIteration:
            answer = no_reply("Its supervisor ended without a word.", lost=True)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
            # Also where Ray's memory monitor killed it, which cannot see whose processes took the memory.
            answer = no_reply(f"A worker was lost: {reason}", lost=True)
        if isinstance(answer, list):
            return answer
        # Removing a placement group kills the workers still in it, so there a task is read to its end.
        if not self._group or not is_a_share or index in self._outcomes or answer.lost:
            del self.waiting[ready]
        if isinstance(answer, remote.Seat):
            self._seats[index] = answer
            if len(self._seats) == self._nodes:
                self._launch()
            return []
        answer = self._outcomes.setdefault(index, answer)
        if index == 0 or answer.trouble:
            wait = _SILENT_NODE if answer.raised else _OTHER_SHARES
            self._deadline = min(self._deadline, time.monotonic() + wait)
        return []

    def outcome(self) -> Outcome | None:
        if self.waiting and time.monotonic() < self._deadline:
            return None
        return most_telling(self._outcomes)

    def close(self) -> None:
        for unfinished in self.waiting:
            ray.cancel(unfinished)
        self.waiting.clear()
        if self._group:
            remove_placement_group(self._group)
