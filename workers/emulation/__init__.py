"""Makes a CPU give the answers of a GPU: CUDA's autocast rules, and its kernels' rounding."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from . import attention, autocast_rules, fft, guards, kernels


@contextmanager
def emulate_cuda(half_kernels: bool = True) -> Iterator[None]:
    """`half_kernels=False` spares an fp32 run the cost of intercepting its matmuls."""
    library = torch.library.Library("aten", "IMPL")
    try:
        autocast_rules.register(library)
        attention.register(library)
        if half_kernels:
            kernels.register(library)
            fft.register(library)
        with guards.redirected():
            yield
    finally:
        library._destroy()
