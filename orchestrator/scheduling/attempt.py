"""One try at one piece of work: a Ray task on each node that it spans."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from . import remote
from .supervisor import Share
from .work import Event, Outcome, most_telling

# Ray would retry a crashed task unasked, and end a worker after each GPU task.
_run_share = ray.remote(max_retries=0, max_calls=0, num_returns="streaming")(remote.run_share)
_free_address = ray.remote(num_cpus=0, max_retries=0)(remote.free_address)
_SILENT_NODE = 45.0  # Ray needs about this long to declare a node dead


class Attempt:
    def __init__(self, share: Share, per_node: int, demand: dict[str, float], run: str) -> None:
        self.work, self._share, self._run = share.work, share, run
        self._per_node, self._demand = per_node, demand
        self._nodes = self.work.ranks // per_node
        self._outcomes: dict[int, Outcome] = {}
        self._deadline = float("inf")
        self.waiting: dict[Any, int] = {}  # what to wait on, and the node that it speaks for
        self._group = placement_group([demand] * self._nodes) if self._nodes > 1 else None
        if self._group:  # this task starts once every node is reserved
            self.waiting[_free_address.options(**self._placed(0)).remote()] = -1
        else:
            self._launch(None)

    def _placed(self, index: int) -> dict[str, Any]:
        return (
            {"scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, index)}
            if self._group
            else {}
        )

    def _launch(self, rendezvous: str | None) -> None:
        custom = {name: amount for name, amount in self._demand.items() if name not in ("CPU", "GPU")}
        reserved = {
            "num_cpus": self._demand["CPU"],
            "num_gpus": self._demand.get("GPU", 0),
            "resources": custom,
        }
        for index in range(self._nodes):
            ranks = range(index * self._per_node, (index + 1) * self._per_node)
            share = replace(self._share, ranks=ranks, rendezvous=rendezvous)
            self.waiting[_run_share.options(**reserved, **self._placed(index)).remote(share, self._run)] = (
                index
            )

    def read(self, ready: Any, on_events: Callable[[list[Event]], None]) -> None:
        index = self.waiting[ready]
        try:
            answer = ray.get(ready if index < 0 else next(ready))
        except StopIteration:
            answer = Outcome(problem="Its supervisor ended without a word.", lost=True)
        except ray.exceptions.RayError as error:
            reason = str(getattr(error, "cause", error)).strip().splitlines()[0]
            no_memory = isinstance(error, ray.exceptions.OutOfMemoryError)
            answer = Outcome(problem=f"A worker was lost: {reason}", lost=True, out_of_memory=no_memory)
        if isinstance(answer, list):
            return on_events(answer)
        del self.waiting[ready]
        if isinstance(answer, str):
            return self._launch(answer)
        self._outcomes[index] = answer
        echo = (
            answer.result is not None and answer.result.get("status") == "error"
        )  # perhaps of another's fate
        if index <= 0 or answer.trouble:
            self._deadline = min(
                self._deadline, time.monotonic() + (_SILENT_NODE if echo else 3.0 * (index > 0))
            )
        return None

    def outcome(self) -> Outcome | None:
        """None until it has ended."""
        if self.waiting and time.monotonic() < self._deadline:
            return None
        telling = [
            outcome for index, outcome in sorted(self._outcomes.items()) if index <= 0 or outcome.trouble
        ]
        return most_telling(telling)

    def close(self) -> None:
        for unfinished in self.waiting:
            ray.cancel(unfinished)
        if self._group:
            remove_placement_group(self._group)
