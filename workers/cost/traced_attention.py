"""Attention for a trace: as a fused kernel of CUDA's where one takes the inputs, and op by op elsewhere."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..emulation.registration import replace
from ..runtime.storage import StorageCounter
from ..runtime.tensors import HALF, dtype_name
from .timeline import Timeline

_UNFUSED = torch.ops.aten._scaled_dot_product_attention_math.default
_WIDEST_FLASH_HEAD = 256
_BACKWARD_PRODUCTS = 5  # to the forward pass's two: it computes the scores again


def is_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether CUDA's flash or memory-efficient kernel takes these, from Ampere on."""
    if not (query.dim() == key.dim() == value.dim() == 4) or query.dtype not in (*HALF, torch.float32):
        return False
    width = query.shape[-1]
    if query.dtype in HALF and mask is None and width == value.shape[-1] <= _WIDEST_FLASH_HEAD:
        return True
    aligned = all(tensor.shape[-1] * tensor.element_size() % 16 == 0 for tensor in (query, value))
    return aligned and query.shape[:2] == key.shape[:2]


def _count(products: int, query: Tensor, key: Tensor, value: Tensor, causal: bool, tensors: Any) -> None:
    timeline = StorageCounter.active
    if isinstance(timeline, Timeline):
        scores = math.prod(query.shape[:-1]) * key.shape[-2] / (2 if causal else 1)
        flops = products * scores * (query.shape[-1] + value.shape[-1])
        timeline.tally.attention(*timeline.place(), query.dtype, flops, tensors)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, causal: bool, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Tensor:
        rows, heads, length, _ = query.shape
        # The fused kernels' layout, which makes joining the heads free.
        output = value.new_empty(rows, length, heads, value.shape[-1]).transpose(1, 2)
        ctx.causal = causal
        ctx.save_for_backward(query, key, value, mask, output)
        _count(2, query, key, value, causal, (query, key, value, mask, output))
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, output = ctx.saved_tensors
        needed = zip((query, key, value, mask), ctx.needs_input_grad[1:], strict=True)
        found = [torch.empty_like(tensor) if need else None for tensor, need in needed]
        _count(_BACKWARD_PRODUCTS, query, key, value, ctx.causal, (query, key, value, mask, output, found))
        return None, *found


@contextmanager
def tracing_attention(unfused: list[str]) -> Iterator[None]:
    """Goes inside `emulate_cuda`. Adds to `unfused` a description of each call that CUDA would not fuse."""

    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        dropout: float = 0.0,
        causal: bool = False,
        **options: Any,
    ) -> Tensor:
        if not query.dtype == key.dtype == value.dtype:
            raise RuntimeError("Expected query, key, and value to have the same dtype.")
        fused = is_fused(query, key, value, mask)
        if mask is not None and mask.dtype is torch.bool:  # as CUDA does, for every kernel
            mask = query.new_zeros(mask.shape).masked_fill_(~mask, -math.inf)
        if fused:
            return _Fused.apply(causal, query, key, value, mask)
        unfused.append(
            f"{dtype_name(query.dtype)} queries {list(query.shape[1:])} and keys {list(key.shape[1:])}"
        )
        with torch.autocast("cpu", enabled=False):
            return _UNFUSED.decompose(query, key, value, mask, dropout, causal, **options)[0]

    library = torch.library.Library("aten", "IMPL")
    try:
        replace(library, "scaled_dot_product_attention", attend, "AutogradCPU", allow_override=True)
        yield
    finally:
        library._destroy()
