"""Reads an exception for what it says about precision, and for where it was raised."""

import errno
import re
import traceback
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointError

from ...redaction import hidden
from ..schema.vocabulary import Kind, Phase
from .origins import Site
from .source_lines import is_model_code

_WORDINGS = {
    Kind.OUT_OF_MEMORY: r"out of memory|can't allocate memory|not enough memory|bad_alloc"
    r"|ALLOC_FAILED",
    Kind.OVERFLOW: r"without overflow|value cannot be converted",
    Kind.UNSUPPORTED_OP: r"not implemented for|unsupported dtype|not supported|only support"
    r"|unsafe to autocast|unsupported scalartype|low precision dtypes|does(n't| not) support",
    Kind.DTYPE_MISMATCH: r"same (d|scalar )?type|expected (scalar|d) ?type|mixed dtype|found dtype"
    r"|dtypes? match|should be the same|expected .*dtype|must have the same|type mismatch",
}


def kind_of(error: BaseException) -> Kind | None:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return Kind.OUT_OF_MEMORY
    if isinstance(error, CheckpointError):
        return Kind.RECOMPUTE_MISMATCH
    return next((kind for kind, words in _WORDINGS.items() if re.search(words, str(error), re.I)), None)


def names_16_bits(error: BaseException) -> bool:
    return bool(re.search(r"fp16|bf16|float16|\bhalf\b|16.bit", str(error), re.I))


def refuses_fp32(error: BaseException) -> bool:
    """For an error of a pass in fp32. A kernel's own check names the formats that it takes, or is bare."""
    is_bare = isinstance(error, AssertionError) and not str(error)
    return names_16_bits(error) or is_bare or kind_of(error) in (Kind.UNSUPPORTED_OP, Kind.DTYPE_MISMATCH)


def lacks_memory(error: BaseException) -> bool:
    return kind_of(error) == Kind.OUT_OF_MEMORY


def lacks_room(error: BaseException) -> bool:
    """In memory, or on the disk that a replay is paged to."""
    full_disk = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return full_disk or lacks_memory(error)


def lost_a_rank(error: BaseException) -> bool:
    return isinstance(error, torch.distributed.DistError) or bool(re.search(r"gloo|NCCL", str(error)))


def summary(error: BaseException) -> str:
    lines = hidden(str(error)).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def raised_at(
    error: BaseException, names: Mapping[nn.Module, str] = {}, phase: Phase = Phase.FORWARD
) -> Site:
    module, source = "", ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and owner in names:
            module = names[owner]
        if is_model_code(frame):
            source = f"{Path(frame.f_code.co_filename).name}:{line}"
    return Site(module, source=source, phase=phase)


def raised_by_torch(error: BaseException) -> bool:
    """Whether an op or a library raised it, and not a `raise` in the recipe."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    library = any(part in ("torch", "fairscale") for part in Path(last.filename).parts)
    return library or not (last.line or "").startswith(("raise", "assert"))


def is_cpu_limit(error: BaseException) -> bool:
    """A GPU has most kernels for the complex numbers that an fp16 FFT makes; a CPU has few."""
    return "not implemented for 'ComplexHalf'" in str(error)


def leave_checkpoints(error: Exception) -> None:
    """In torch 2.11 a checkpointed block that raises leaves its hooks on, and every replay would fail."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint" and "gen" in frame.f_locals:
            frame.f_locals["gen"].close()
