"""Shows a batch's tensors in the one form that the looks read: ids in rows."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import one_hot

Back = Callable[[Tensor], Tensor]
_FEWEST_CLASSES, _SHORTEST = 4, 8


def as_rows(given: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Back]]:
    """With the way back for each that it changes: a one-hot input, or a lone sequence with no batch."""
    if not given:
        return {}, {}
    name, first = next(iter(given.items()))
    if first.dim() == 3 and first.is_floating_point() and ((first == 0) | (first == 1)).all():
        for axis in (2, 1):
            if first.shape[axis] >= _FEWEST_CLASSES and (first.sum(axis) == 1).all():
                return given | {name: first.argmax(axis)}, {name: partial(_one_hot, like=first, axis=axis)}
    is_ids = first.dim() == 1 and len(first) >= _SHORTEST and not first.is_floating_point()
    if is_ids and all(each.dim() <= 1 for each in given.values()):
        rows = {name: each[None] for name, each in given.items() if abs(each.numel() - len(first)) <= 1}
        return given | rows, dict.fromkeys(rows, torch.flatten)
    return given, {}


def _one_hot(ids: Tensor, like: Tensor, axis: int) -> Tensor:
    return one_hot(ids, like.shape[axis]).movedim(2, axis).to(like.dtype).contiguous()
