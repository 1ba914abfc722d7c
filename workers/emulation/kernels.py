"""Half-precision kernels that compute in fp32 and round once, as tensor cores do.

The CPU's own are up to 23 times slower, accumulate in 16 bits, or do not exist.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..tensors import HALF
from .registration import overload, replace

WIDENED_OPS = """mm addmm bmm baddbmm addbmm mv addmv dot convolution convolution_backward
    native_layer_norm_backward embedding_dense_backward avg_pool3d avg_pool3d_backward
    _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward multi_margin_loss multi_margin_loss_backward
    multilabel_margin_loss_forward multilabel_margin_loss_backward""".split()  # noqa: SIM905
# In a half dtype the CPU draws another stream than in fp32, which would unpair a trial from its twin.
RANDOM_OPS = ("uniform_", "normal_", "exponential_")
RECURRENT_OPS = ("lstm.input", "lstm.data")


def _round(result: Any, dtype: torch.dtype) -> Any:
    if isinstance(result, tuple):
        return tuple(_round(item, dtype) for item in result)
    return result.to(dtype) if result is not None and result.dtype is torch.float32 else result


def _widened(original: Any) -> Callable[..., Any]:
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        dtype = args[0].dtype
        if dtype not in HALF:
            return original.call_boxed(keyset, *args, **kwargs)
        wide = list(args)
        for index, value in enumerate(args):
            if isinstance(value, Tensor) and value.is_floating_point():
                if value.dtype is not dtype:  # an error on a GPU too, so let torch raise it
                    return original.call_boxed(keyset, *args, **kwargs)
                wide[index] = value.float()
        return _round(original.call_boxed(keyset, *wide, **kwargs), dtype)

    return kernel


def _drawn_in_fp32(name: str, original: Any) -> Callable[..., Any]:
    def kernel(keyset: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if tensor.dtype not in HALF:
            return original.call_boxed(keyset, tensor, *args, **kwargs)
        drawn = torch.empty_like(tensor, dtype=torch.float32)
        tensor.copy_(original.call_boxed(keyset, drawn, *args, **kwargs))
        if name == "uniform_":  # rounding must not reach the open end of the interval
            low, high = (*args, *(0.0, 1.0)[len(args) :])
            tensor.masked_fill_(tensor == high, low)
        return tensor

    return kernel


def _without_onednn(op: Any) -> Callable[..., Any]:
    """oneDNN's LSTM needs half-precision hardware; torch's own is made of the matmuls above."""

    def kernel(sequence: Tensor, *args: Any) -> Any:
        enabled = torch._C._get_mkldnn_enabled()
        torch._C._set_mkldnn_enabled(enabled and sequence.dtype not in HALF)
        try:
            return op.decompose(sequence, *args)
        finally:
            torch._C._set_mkldnn_enabled(enabled)

    return kernel


def register(library: torch.library.Library) -> None:
    for name in WIDENED_OPS:
        original = torch.library.get_kernel(overload(name), "CPU")
        replace(library, name, _widened(original), "CPU", with_keyset=True)
    for name in RANDOM_OPS:
        original = torch.library.get_kernel(overload(name), "CPU")
        replace(library, name, _drawn_in_fp32(name, original), "CPU", with_keyset=True)
    for name in RECURRENT_OPS:
        replace(library, name, _without_onednn(overload(name)), "AutogradCPU")
