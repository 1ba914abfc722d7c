"""Lets one pass take another's side in near ties, as between two codes, two experts or two heads.

Rounding breaks a few ties the other way. Either choice is as good, but the gradients that follow differ
wholly, and would pass for a fault of the precision. An op that is given the other pass's scores makes that
pass's choice, and shares the gradient among exact ties as it did.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from ..runtime.tensors import floats_in, map_tensors, masked
from ..schema import thresholds
from ..schema.modes import Format

_RANKING = {"argmax", "argmin", "max", "min", "amax", "amin", "aminmax", "topk", "sort", "argsort"}
_RANKING |= {"kthvalue", "median", "gumbel_softmax"}
_COMPARING = {"lt", "le", "gt", "ge", "eq", "ne", "less", "less_equal", "greater", "greater_equal"}
_COMPARING |= {"maximum", "minimum", "fmax", "fmin"}
_COMPARING |= {"item", "tolist", "numpy", "array"}  # Python may then choose, as a matcher does


class Choices:
    """Notes the scores behind each choice."""

    def __init__(self) -> None:
        self.scores: dict[tuple[str, int], list[Tensor]] = {}  # by the op, and the count of its calls
        self._calls: Counter[str] = Counter()

    def see(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if (name in _RANKING or name in _COMPARING) and (operands := floats_in(args[:2])):
            self._calls[name] += 1
            chosen = dict(zip(operands, self._choose_by((name, self._calls[name]), operands), strict=True))
            args = map_tensors(lambda tensor: chosen.get(tensor, tensor), args)
        return func(*args, **kwargs)

    def _choose_by(self, key: tuple[str, int], operands: list[Tensor]) -> list[Tensor]:
        self.scores[key] = [operand.detach().to("cpu", copy=True) for operand in operands]
        return operands


class FollowedChoices(Choices):
    """In fp32, chooses by the scores of `leading` wherever they are right but for ordinary rounding.

    `nudged` has fp32's scores after the weights have moved by a rounding.
    """

    def __init__(self, leading: Choices, nudged: Choices, limits: Format) -> None:
        super().__init__()
        self._leading, self._nudged, self._limits = leading.scores, nudged.scores, limits

    def _choose_by(self, key: tuple[str, int], operands: list[Tensor]) -> list[Tensor]:
        errors, moves = (_gaps(scores.get(key, []), operands) for scores in (self._leading, self._nudged))
        if not errors or not self._is_rounding(key[0], operands, _size(errors), moves):
            return operands
        return [operand + error for operand, error in zip(operands, errors, strict=True)]

    def _is_rounding(self, op: str, operands: list[Tensor], error: float, moves: list[Tensor]) -> bool:
        if op in _COMPARING and moves and not _size(moves):
            return False  # no weight bears on these, so they are such as positions, which must be exact
        scores = torch.stack(torch.broadcast_tensors(*(o.detach().to(operands[0]) for o in operands)))
        scores = scores.masked_fill(masked(scores, scores), 0)
        if error > self._limits.output_tolerance * _size([scores]):
            return False
        # An offset makes an error look small, so hold it against how far the scores lie apart.
        spreads = [_size([scores - scores.mean(dim, True)]) for dim, n in enumerate(scores.shape) if n > 1]
        return (
            error <= self._limits.output_tolerance * min(spreads, default=0.0)
            or error <= thresholds.SENSITIVITIES * _size(moves)
            or (scores.numel() <= thresholds.FEW_SCORES and error <= self._limits.spacing * _size([scores]))
        )


def _gaps(others: list[Tensor], operands: list[Tensor]) -> list[Tensor]:
    """What to add to each operand to get the other pass's. Empty where that pass had other shapes."""
    if [other.shape for other in others] != [operand.shape for operand in operands]:
        return []
    pairs = [(other.to(own), own.detach()) for other, own in zip(others, operands, strict=True)]
    return [(other - own).masked_fill(masked(other, own), 0) for other, own in pairs]


def _size(tensors: list[Tensor]) -> float:
    """The largest root mean square."""
    return max((float(tensor.double().square().mean().sqrt()) for tensor in tensors), default=0.0)
