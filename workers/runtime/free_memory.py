"""How much more memory this process may take. A host that runs out does not raise: it kills."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

_SPARED = 2**27  # bytes that are left to the run itself
_LOOK_AFTER, _MARGIN = 2**24, 4  # bytes made between two looks; times the largest result so far
_CGROUPS = Path("/sys/fs/cgroup")
# By the version of cgroups: the folder, its limits, its usage, and the part of that which is idle cache.
_SECOND = "", ("memory.max", "memory.high"), "memory.current", "inactive_file"
_FIRST = "memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file"


def on_the_host() -> int:
    """Within the limit of its container or its Slurm job, too."""
    return max(0, min([_of_the_machine(), *_of_its_cgroups()]) - _SPARED)


class HostGuard:
    """Is shown each op's result, and ends a replay in time. That may keep far more than its run does."""

    def __init__(self) -> None:
        self._made = self._largest = 0

    def __call__(self, result: object) -> None:
        if type(result) is not torch.Tensor or not result.is_cpu or result.layout != torch.strided:
            return
        size = 0 if result._is_view() or result.is_nested else result.nbytes
        self._made, self._largest = self._made + size, max(self._largest, size)
        if self._made >= _LOOK_AFTER:
            self._made = 0
            if on_the_host() < _MARGIN * self._largest:
                raise MemoryError("It was ended before the host ran out of memory.")


def trim(file: int) -> None:
    """Hands back what the allocator has free, and what the kernel has cached of a file."""
    with suppress(AttributeError):  # only Linux has these
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
        ctypes.CDLL(None).malloc_trim(0)


def on_the_card(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return max(0, torch.cuda.mem_get_info(device)[0] + cached - _SPARED)


def in_use(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    with suppress(OSError):
        resident, of_files = map(int, Path("/proc/self/statm").read_text().split()[1:3])
        return (resident - of_files) * os.sysconf("SC_PAGE_SIZE")
    return 0


def is_in_memory(folder: str) -> bool:
    """Whether its files take memory, and not disk."""
    with suppress(OSError):
        mounts = [line.split()[1:3] for line in Path("/proc/self/mounts").read_text().splitlines()]
        holding = [
            (len(point), kind) for point, kind in mounts if Path(folder).resolve().is_relative_to(point)
        ]
        return max(holding)[1] in ("tmpfs", "ramfs")
    return False


def _of_the_machine() -> int:
    with suppress(OSError, ValueError):
        return 1024 * _figure(Path("/proc/meminfo"), "MemAvailable:")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4


def _of_its_cgroups() -> Iterator[int]:
    """Its own and each one above it. A container sees its own as the top."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            top, limits, usage, cache = _FIRST if controllers else _SECOND
            own = Path(path.lstrip("/"))
            for folder in (_CGROUPS / top / group for group in (own, *own.parents)):
                for limit in limits:
                    with suppress(OSError, ValueError):  # such as "max"
                        most, used = (int((folder / name).read_text()) for name in (limit, usage))
                        yield most - used + _figure(folder / "memory.stat", cache)


def _figure(table: Path, name: str) -> int:
    words = table.read_text().split()
    return int(words[words.index(name) + 1])
