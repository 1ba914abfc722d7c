"""Attentive statistics pooling (Okabe et al. 2018), with ECAPA's attention for each channel."""

import torch
from torch import nn

SMALLEST_VARIANCE = 1e-8


class AttentiveStatisticsPooling(nn.Module):
    def __init__(self, channels: int, bottleneck: int = 128, global_context: bool = True) -> None:
        super().__init__()
        self.global_context = global_context
        self.attention = nn.Sequential(
            nn.Conv1d(channels * (3 if global_context else 1), bottleneck, 1),
            nn.Tanh(),
            nn.Conv1d(bottleneck, channels, 1, bias=False),
        )

    def forward(self, states: torch.Tensor, lengths: torch.Tensor | None = None) -> torch.Tensor:
        """Batch x channels x time, and each row's share of the time, to its means and then its deviations."""
        present = frame_mask(states, lengths)
        context = states
        if self.global_context:
            overall = _statistics(states, present / present.sum(-1, keepdim=True))
            context = torch.cat([states, overall[..., None].expand(-1, -1, states.shape[-1])], dim=1)
        weights = self.attention(context).float().masked_fill(~present, -torch.inf).softmax(-1)
        return _statistics(states, weights)


def frame_mask(states: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
    """Batch x 1 x time. Boolean, so that it changes the dtype of nothing it meets."""
    rows, _, time = states.shape
    if lengths is None:
        return torch.ones(rows, 1, time, dtype=torch.bool, device=states.device)
    frames = (lengths.float() * time).round().clamp(min=1)
    return torch.arange(time, device=states.device) < frames[:, None, None]


def _statistics(states: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """In fp32: in fp16 a square overflows from 256 up, and the variance's floor rounds to zero."""
    values = states.float()
    mean = (weights * values).sum(-1, keepdim=True)
    variance = (weights * (values - mean).square()).sum(-1)
    return torch.cat([mean[..., 0], variance.clamp(min=SMALLEST_VARIANCE).sqrt()], dim=1).to(states.dtype)
