"""Measures how two results differ, and changes inputs so that they might."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...schema import thresholds

_COMMON_SHARE, _ENOUGH_IDS = 0.25, 8


def moved(then: Tensor, now: Tensor) -> Tensor:
    """For each vector of the last dimension, its change over the usual spread of one."""
    then, now = (each.nan_to_num(0.0, 0.0, 0.0) for each in (then, now))
    is_mask = then.abs() > 3e4
    then, now = then.masked_fill(is_mask, 0), now.masked_fill(is_mask, 0)
    centred = then - then.mean(-1, keepdim=True) if then.shape[-1] > 2 else then
    spread = centred.square().sum(-1).mean().sqrt().clamp_min(1e-12)
    return (now - then).norm(dim=-1) / spread


def largest(changes: Tensor) -> float:
    return float(changes.max()) if changes.numel() else 0.0


def differs(then: Tensor, now: Tensor) -> Tensor:
    """Element by element, beyond rounding."""
    ordinary = then[then.abs() < 3e4]
    scale = float(ordinary.square().mean().sqrt()) if ordinary.numel() else 0.0
    return (now - then).abs() > thresholds.LEAK_IN_A_TRACE * (scale + then.abs().clamp_max(3e4))


def leaves_its_places(then: Tensor, now: Tensor, changed: Tensor, others: int | None) -> bool | None:
    """Whether a difference is confined to the `changed` places on no axis that could be theirs.

    Such an axis has their number, or is that axis folded with so many `others`, or with any if that is None.
    """
    if then.shape != now.shape:
        return None
    different, answers = differs(then, now), []
    for axis, size in enumerate(then.shape):
        along = different.movedim(axis, 0).reshape(size, -1).any(1)
        answers += [bool((along & ~allowed).any()) for allowed in _layouts(changed, size, others)]
    return all(answers) if answers else None


def _layouts(changed: Tensor, size: int, others: int | None) -> Iterator[Tensor]:
    count = len(changed)
    for length in (count,) if others is None else (count, count - 1):
        if length > 1 and size % length == 0 and (others is None or size // length in (1, others)):
            yield changed[:length].repeat(size // length)
            yield changed[:length].repeat_interleave(size // length)


def altered(tensor: Tensor, where: Tensor, keeping: set[int] | None = None) -> Tensor:
    """Other values in those places, of the same sort. Without `keeping`, special ids are changed too."""
    where = where.reshape(*where.shape, *[1] * (tensor.dim() - where.dim())).expand(tensor.shape)
    if tensor.is_floating_point():
        return torch.where(where, _with_noise(tensor), tensor)
    ids, counts = tensor[tensor >= 0].unique(return_counts=True)
    is_ordinary = ~torch.isin(ids, ids.new_tensor([each for each in keeping or () if each >= 0]))
    if len(ids) >= _ENOUGH_IDS:  # one that fills much of the batch is padding, or holds an image's place
        is_ordinary &= counts < _COMMON_SHARE * counts.sum()
    ids = ids[is_ordinary]
    if len(ids) < 2:
        return tensor
    other = ids[(torch.searchsorted(ids, tensor.contiguous()) + len(ids) // 2) % len(ids)]
    return torch.where(where if keeping is None else where & torch.isin(tensor, ids), other, tensor)


def _with_noise(tensor: Tensor) -> Tensor:
    """Within its own range, as a step may take only probabilities, or only what has a logarithm."""
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    finite = tensor[tensor.isfinite()].float()
    if not (spread := float(finite.std().nan_to_num())):
        return tensor + noise.to(tensor)
    low, high, noise = float(finite.min()), float(finite.max()), (noise * spread).to(tensor)
    fits = (tensor + noise >= low) & (tensor + noise <= high)
    return (tensor + noise.where(fits, -noise)).clamp(low, high)
