"""Differentiable collectives, for losses that look at the whole batch and not one rank's part."""

from typing import Any

import torch
from torch import distributed


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss uses the sum, so the gradient is a sum over ranks too."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return _SumOverRanks.apply(gradients[0])


def summed(tensor: torch.Tensor) -> torch.Tensor:
    return _SumOverRanks.apply(tensor) if _has_peers() else tensor


def gathered(rows: torch.Tensor) -> torch.Tensor:
    """Every rank's rows, in rank order. A sum with zeros, since every back end can differentiate that."""
    if not _has_peers():
        return rows
    slots = [torch.zeros_like(rows)] * distributed.get_world_size()
    slots[distributed.get_rank()] = rows
    return summed(torch.cat(slots))


def _has_peers() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
