"""The watchers of a run's ranks, which keep off the loop's own process group.

If one is missing, late or elsewhere in its loop, they part, and each goes on alone. None ever ends the run.
"""

import pickle
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..runtime.ranks import Ranks

T = TypeVar("T")

# Ranks have just met in the backward pass, so one that is this late is not coming.
_FOR_A_GREETING, _FOR_A_STEP = timedelta(seconds=2), timedelta(seconds=10)
_FOR_A_REPLAY = timedelta(hours=2)
_POLL_SECONDS, _COLUMNS = 0.02, 8
_MEETINGS = "orchestrate/meetings"  # so far, as a program may watch one loop after another


def rank_and_size() -> tuple[int, int]:
    return (
        (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
    )


class Parted(Exception):
    pass


class Peers(Ranks):
    """Until `meet`, and once they have parted, it is a run of one rank."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self._store: dist.Store | None = None
        self._group: Any = None

    def announce(self) -> None:
        """Before the first backward pass, so that by its end the others know."""
        rank, size = rank_and_size()
        if size > 1 and self._store is None:
            common = dist.distributed_c10d._get_default_store()
            self._store = dist.PrefixStore(f"{_MEETINGS}/{common.add(_MEETINGS, 0)}", common)
            self._store.set(f"here/{rank}", "")

    def meet(self) -> list[int]:
        """Returns the ranks that are watched. Only if all are do they work together."""
        self.announce()
        (rank, size), store = rank_and_size(), self._store
        if store is None:
            return [rank]
        deadline, everyone = time.monotonic() + _FOR_A_GREETING.seconds, [f"here/{r}" for r in range(size)]
        while not store.check(everyone) and not store.check(["met"]) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        # The first to decide does so for all.
        verdict = store.compare_set("met", "", "yes" if store.check(everyone) else "no")
        if store.add("decided", 1) == 1:
            dist.distributed_c10d._get_default_store().add(_MEETINGS, 1)
        if verdict == b"yes":
            try:
                self._group = dist.ProcessGroupGloo(dist.PrefixStore("group", store), rank, size, _FOR_A_STEP)
                self.rank, self.size = rank, size
            except RuntimeError:
                self.part()
        return [other for other in range(size) if store.check([everyone[other]])]

    def part(self) -> None:
        """Closing the connections ends any wait for this rank."""
        self._group, self.rank, self.size = None, 0, 1

    def table(self, row: Sequence[float], place: object) -> list[list[float]]:
        """Every rank's row, at the start of an update. `place` must be the same on all."""
        try:
            return self._exchange(row, repr(place), _FOR_A_STEP)
        except Parted:
            return [list(row)]

    @contextmanager
    def together(self, needed: bool) -> Iterator[None]:
        """Around any other exchange. A rank back in its loop could keep another waiting for good."""
        yield
        if needed:
            self.any(False)

    def any(self, flag: bool) -> bool:
        try:
            return any(row[0] for row in self._exchange([flag], _caller(), _FOR_A_REPLAY))
        except Parted:
            return flag

    def gather(self, value: T) -> list[T]:
        if self._group is None:
            return [value]
        own = bytearray(pickle.dumps(value))
        try:
            sizes = [int(row[0]) for row in self._exchange([len(own)], _caller(), _FOR_A_REPLAY)]
            parts = torch.zeros(sum(sizes), dtype=torch.uint8, device="cpu").split(sizes)
            parts[self.rank].copy_(torch.frombuffer(own, dtype=torch.uint8))
            self._add_up(parts[0]._base, _FOR_A_REPLAY)
        except Parted:
            return [value]
        return [pickle.loads(part.numpy().tobytes()) for part in parts]

    def from_first(self, value: T) -> T:
        return self.gather(value)[0]

    def total(self, values: Tensor) -> Tensor:
        return torch.stack(self.gather(values.cpu())).sum(0)

    def put_together(self, own_part: Tensor) -> None:
        """Fills in, where this rank's tensor on the host is zero, what the others have. Raises Parted."""
        if self._group is None:
            raise Parted
        self._exchange([], repr(own_part.shape), _FOR_A_REPLAY)
        self._add_up(own_part.view(-1).view(torch.uint8), _FOR_A_REPLAY)

    def _exchange(self, row: Sequence[float], place: str, patience: timedelta) -> list[list[float]]:
        """Every exchange begins with one of these, all of one size, so that ranks that differ can tell."""
        if self._group is None:
            return [list(row)]
        rows = torch.zeros(self.size, _COLUMNS, dtype=torch.float64, device="cpu")
        rows[self.rank, : len(row) + 1] = rows.new_tensor([zlib.crc32(place.encode()), *row])
        self._add_up(rows, patience)
        table = rows.tolist()
        if len({each[0] for each in table}) > 1:
            self.part()
            raise Parted
        return [each[1 : len(row) + 1] for each in table]

    def _add_up(self, values: Any, patience: timedelta) -> None:
        options = dist.AllreduceOptions()
        options.timeout = patience
        try:
            self._group.allreduce([values], options).wait()
        except RuntimeError:
            self.part()
            raise Parted from None


def _caller() -> str:
    frame: FrameType = sys._getframe()
    while frame.f_globals is globals() and frame.f_back:
        frame = frame.f_back
    return f"{frame.f_code.co_qualname}:{frame.f_lineno}"
