"""cuFFT's fp16 transforms, which exist for sizes that are powers of two. A CPU has none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .registration import overload, replace

_WIDER = {torch.float16: torch.float32, torch.complex32: torch.complex64}
_NARROWER = {wide: narrow for narrow, wide in _WIDER.items()}
_OPS = [
    f"fft_{kind}{rank}"
    for kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
    for rank in ("", "2", "n")
]


def _signal_sizes(name: str, named: dict[str, Any], signal: Tensor, result: Tensor) -> list[int]:
    if name.startswith("stft"):
        return [named["n_fft"]]
    asked, dims = named.get("n") or named.get("s"), named["dim"]
    if asked:
        return asked if isinstance(asked, list) else [asked]
    dims = [dims] if isinstance(dims, int) else dims or range(signal.dim())
    return [(result if name.startswith(("fft_ir", "fft_h")) else signal).shape[dim] for dim in dims]


def _in_fp32(name: str) -> Callable[..., Tensor]:
    op = overload(name)

    def kernel(signal: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        windows = [value.dtype for value in args if isinstance(value, Tensor)]
        # A wider window promotes the signal before it is transformed.
        if any(dtype not in _WIDER for dtype in (signal.dtype, *windows)):
            return op.decompose(signal, *args, **kwargs)
        wide = [value.to(_WIDER[value.dtype]) if isinstance(value, Tensor) else value for value in args]
        result = op.decompose(signal.to(_WIDER[signal.dtype]), *wide, **kwargs)
        named = {argument.name: argument.default_value for argument in op._schema.arguments[1:]}
        named |= dict(zip(named, args, strict=False)) | kwargs
        sizes = _signal_sizes(name, named, signal, result)
        if any(size & (size - 1) for size in sizes):
            raise NotImplementedError(
                f"cuFFT only supports sizes that are powers of two in fp16, not {sizes}"
            )
        return result.to(_NARROWER[result.dtype])

    return kernel


def register(library: torch.library.Library) -> None:
    for name in [*_OPS, "stft", "stft.center"]:
        replace(library, name, _in_fp32(name), "AutogradCPU")
