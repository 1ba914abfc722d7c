"""Makes a CPU give the answers of a GPU: CUDA's autocast rules, and its kernels' rounding."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from . import attention, autocast_rules, fft, guards, kernels, normalisation, weaknesses


@contextmanager
def _replacing_kernels() -> Iterator[torch.library.Library]:
    library = torch.library.Library("aten", "IMPL")
    try:
        yield library
    finally:
        library._destroy()


@contextmanager
def emulate_cuda(half_kernels: bool = True) -> Iterator[None]:
    """`half_kernels=False` spares an fp32 run the cost of intercepting its matmuls."""
    with _replacing_kernels() as library, guards.redirected():
        autocast_rules.register(library)
        attention.register(library)
        if half_kernels:
            for part in (kernels, normalisation, weaknesses, fft):
                part.register(library)
        yield


@contextmanager
def same_masks_in_every_dtype(device: torch.device) -> Iterator[None]:
    """For passes that are compared. From one seed, a GPU draws other masks in 16 bits than in fp32."""
    with _replacing_kernels() as library:
        if device.type == "cuda":
            attention.register(library, "AutogradCUDA")
        yield
