"""Sinusoidal positions."""

import math

import torch


def sinusoids(length: int, width: int, like: torch.Tensor) -> torch.Tensor:
    """Computed in fp32 and rounded last: bf16 cannot tell positions above 256 apart."""
    columns = torch.arange(width, device=like.device)
    rates = torch.exp((columns // 2 * 2).float() * (-math.log(10_000) / width))
    angles = torch.arange(length, device=like.device).float()[:, None] * rates
    return torch.where(columns % 2 == 0, angles.sin(), angles.cos()).to(like.dtype)
