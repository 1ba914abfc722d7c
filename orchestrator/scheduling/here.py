"""Runs jobs on this machine, with no Ray."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from queue import Empty, SimpleQueue
from threading import Thread

from ..definitions import Machine, Sweep
from ..errors import InputError
from .capacity import Capacity
from .executor import Executor
from .forking import ForkServer, scratch_folder
from .hardware import Hardware, this_machine
from .scheduler import Attempt, Nodes
from .supervisor import Share, supervise
from .work import News, Outcome, Progressed, Work, no_reply


class Here(Executor):
    def __init__(self, sweep: Sweep, device: str | None = None) -> None:
        """`device="cpu"` suits jobs that need no GPU, whatever the sweep's trials need."""
        super().__init__(sweep)
        self._device = device or sweep.trials[0].spec.device

    @cached_property
    def hardware(self) -> Hardware:
        return this_machine(self._device, self._sweep.resources)

    @cached_property
    def server(self) -> ForkServer:
        specs = [trial.spec for trial in self._sweep.trials]
        server = ForkServer.for_recipes(specs, self._sweep.directory, scratch_folder())
        self._cleanup.callback(server.stop)
        return server

    def survey(self) -> tuple[Machine, dict[str, str]]:
        return self.hardware.capacity.machine, {}

    def require_room(self, ranks: int) -> None:
        capacity = self.hardware.capacity
        if capacity.ranks_per_node(ranks) is None:
            raise InputError(f"{capacity.shortfall(ranks)} `orchestrate plan` needs no hardware.")

    def share_of(self, work: Work) -> Share:
        """The whole job, addressed to this machine's fork server."""
        self.server.revive()
        sweep, server = self._sweep, self.server
        paths = server.import_paths[work.spec.recipe]
        return Share(work, range(work.ranks), sweep.resources, sweep.directory, server.address, paths)

    def _start_nodes(self) -> Nodes:
        hardware = self.hardware
        if hardware.capacity.slots == 0:  # a look or a prediction makes do with the cores that there are
            resources = replace(self._sweep.resources, cpus=1)
            hardware = replace(hardware, capacity=replace(hardware.capacity, resources=resources))
        return _OneNode(hardware, self.share_of)


class _OneNode(Nodes):
    def __init__(self, hardware: Hardware, share_of: Callable[[Work], Share]) -> None:
        self._hardware, self._share_of = hardware, share_of
        self._free_cards = list(hardware.cards)
        self._news: SimpleQueue[tuple[_ThreadAttempt, list[News] | Outcome]] = SimpleQueue()

    def capacity(self) -> Capacity:
        return self._hardware.capacity

    def start(self, work: Work, per_node: int) -> Attempt:
        share, cards = self._share_of(work), []
        if work.spec.device == "cuda":  # the scheduler starts no more ranks than there are cards
            cards = [self._free_cards.pop(0) for _ in range(work.ranks)]
            share = replace(share, cards=cards)
        attempt = _ThreadAttempt(work, on_close=lambda: self._free_cards.extend(cards))
        Thread(target=self._supervise, args=(attempt, share), daemon=True).start()
        return attempt

    def wait(self, seconds: float) -> list[Progressed]:
        updates = []
        with suppress(Empty):
            while True:
                attempt, news = self._news.get(timeout=seconds)
                seconds = 0.0  # after the first, take only what is there
                if isinstance(news, Outcome):
                    attempt.ended = news
                else:
                    updates.append(Progressed(attempt.work, news))
        return updates

    def _supervise(self, attempt: "_ThreadAttempt", share: Share) -> None:
        try:
            for news in supervise(share):
                self._news.put((attempt, news))
        except Exception as error:
            self._news.put((attempt, no_reply(f"Its supervisor failed: {error!r}", lost=True)))


class _ThreadAttempt(Attempt):
    """A thread waits for the job's processes, which end at the latest with the fork server."""

    def __init__(self, work: Work, on_close: Callable[[], None]) -> None:
        super().__init__(work)
        self.ended: Outcome | None = None
        self._on_close = on_close

    def outcome(self) -> Outcome | None:
        return self.ended

    def close(self) -> None:
        self._on_close()
