"""Attention and dropout that compute in fp32 and keep for backward only what a GPU's kernels keep.

With dropout the CPU's attention stores its whole score matrix, and its dropout a float mask.
"""

from typing import Any

import torch
from torch import Tensor

from ..probes.memory import off_device, on_device
from ..tensors import HALF
from .registration import replace

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_DROPOUT = torch.ops.aten.dropout.default


def _attend(inputs: list[Any], keep: Tensor | None, dropout: float, causal: bool, options: Any) -> Tensor:
    query, key, value, mask = inputs
    if keep is None:
        return _ATTENTION.decompose(query, key, value, mask, 0.0, causal, **options)
    if options.get("enable_gqa"):
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scale = options.get("scale")
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype is torch.bool else scores + mask
    return (torch.ops.aten._safe_softmax(scores, -1) * keep) @ value / (1 - dropout)


def _widen(tensor: Tensor | None) -> Tensor | None:
    return tensor.float() if tensor is not None and tensor.dtype in HALF else tensor


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dropout: float, causal: bool, options: Any, *inputs: Any) -> Tensor:
        query, key = inputs[:2]
        with off_device(), torch.autocast("cpu", enabled=False):
            keep = None
            if dropout:  # a GPU keeps only the seed of this mask
                keep = query.new_empty((*query.shape[:-1], key.shape[-2]), dtype=torch.bool)
                keep.bernoulli_(1 - dropout)
            ctx.how = (keep, dropout, causal, options)
            output = _attend([_widen(tensor) for tensor in inputs], *ctx.how)
            if output.dim() == 4:  # the fused kernels' layout, which makes joining the heads free
                output = output.transpose(1, 2).contiguous().transpose(1, 2)
            output = output.to(query.dtype, copy=True)
        on_device(output)
        ctx.save_for_backward(*inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needed = ctx.saved_tensors[:4], ctx.needs_input_grad[3:]
        with off_device(), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            leaves = [
                x.detach().requires_grad_() if need else x for x, need in zip(inputs, needed, strict=True)
            ]
            # Inside a checkpointed block this little graph must not go through its hooks.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
                output = _attend([_widen(tensor) for tensor in leaves], *ctx.how)
            wanted = [leaf for leaf, need in zip(leaves, needed, strict=True) if need]
            found = list(torch.autograd.grad(output, wanted, gradient.to(output.dtype)))
        on_device(*found)
        return None, None, None, *(found.pop(0) if need else None for need in needed)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> Tensor:
    fused = query.dtype == key.dtype == value.dtype and dropout < 1 and not query.is_nested
    already_alike = query.dtype not in HALF and not dropout and (mask is None or not mask.requires_grad)
    if already_alike or not fused:
        return _ATTENTION.decompose(query, key, value, mask, dropout, causal, **options)
    return _FusedAttention.apply(dropout, causal, options, query, key, value, mask)


def _dropout(tensor: Tensor, probability: float, train: bool) -> Tensor:
    if not train or not 0 < probability < 1 or not tensor.numel() or not tensor.is_floating_point():
        return _DROPOUT.decompose(tensor, probability, train)
    return torch.native_dropout(tensor, probability, True)[0]


def register(library: torch.library.Library) -> None:
    replace(library, "scaled_dot_product_attention", _attention, "AutogradCPU")
    replace(library, "dropout", _dropout, "AutogradCPU")
