"""The processes of one trial, and what they tell each other outside the model's own collectives."""

import os
import socket
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..schema.messages import Job
from ..tap.patches import Patches

T = TypeVar("T")
# The supervisor ends a trial whose rank hangs; this only has to outlast rank 0's probes.
_PATIENCE = timedelta(hours=2)


@dataclass(eq=False)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def first(self) -> bool:
        return self.rank == 0

    def total(self, values: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            values = values.to(self.device)
            dist.all_reduce(values)
        return values

    def any(self, flag: bool) -> bool:
        return bool(self.total(torch.tensor(float(flag)))) if self.size > 1 else flag

    def any_each(self, flags: list[bool]) -> list[bool]:
        """Agreed on the host, so that no GPU is waited for."""
        values = torch.tensor(flags, dtype=torch.int32)
        if self.size > 1:
            dist.all_reduce(values)
        return values.bool().tolist()

    def apart(self, place: str) -> list[str]:
        """The places that the ranks have reached, if they are not all at the same one."""
        if self.size == 1:
            return []
        mark = zlib.crc32(place.encode())
        extremes = torch.tensor([mark, -mark])
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        return sorted(set(self.gather(place))) if sum(extremes.tolist()) else []

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_first(self, value: T) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]


def join(job: Job) -> Ranks:
    spec = job.spec
    if spec.device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("device=cuda, but torch finds no GPU on this node.")
    device = torch.device("cpu")
    if spec.device == "cuda":
        device = torch.device("cuda", job.gpu)
        torch.cuda.set_device(device)
    if spec.world_size > 1 or spec.wrap.shard != "none":
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        if job.rendezvous is None or job.rendezvous.startswith(("127.0.0.1:", "/")):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
        dist.init_process_group(
            backend, store=_store(job), rank=job.rank, world_size=spec.world_size, timeout=_PATIENCE
        )
    return Ranks(device, job.rank, spec.world_size)


def _store(job: Job) -> dist.Store:
    if job.rendezvous is None:
        return dist.HashStore()
    if job.rendezvous.startswith("/"):
        return dist.FileStore(job.rendezvous, job.spec.world_size)
    host, _, port = job.rendezvous.rpartition(":")
    listener = None
    if job.rank == 0 and host == "127.0.0.1":  # left to itself, the store listens on every interface
        listener = socket.create_server((host, int(port)), backlog=job.spec.world_size + 128).detach()
    return dist.TCPStore(
        host, int(port), job.spec.world_size, job.rank == 0, timedelta(minutes=10), master_listen_fd=listener
    )


@dataclass
class Asked:
    """Stands for `is_initialized`, and notes whether anything wanted to know."""

    called: bool = False

    def __call__(self) -> bool:
        self.called = True
        return False


@contextmanager
def alone() -> Iterator[Asked]:
    """Hides the process group, so that a recipe behaves as in a single process. Yields whether it asked."""
    world, asked = dist.distributed_c10d._world, Asked()
    group, world.default_pg = world.default_pg, None
    try:
        with Patches({"torch.distributed.is_initialized": lambda _: asked}):
            yield asked
    finally:
        world.default_pg = group
