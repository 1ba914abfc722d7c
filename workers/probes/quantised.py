"""Sets each quantised product beside the exact product of the same operands, while the step runs."""

import math
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..precision.quantised import products, rounding
from ..precision.quantised.choice import sizes_of
from ..precision.quantised.layers import quantised_in
from ..precision.quantised.products import Multiplied
from ..schema import thresholds
from ..schema.modes import MODES
from ..schema.quantisations import FORWARD, OPERANDS, QUANTISATIONS, WEIGHT_GRADIENT, Cast, Quantisation
from ..schema.records import ProductCheck, Quantised
from ..watch.probe import At, Found, Probe
from ..watch.schedules import Pace
from ..watch.watch import Watch

_SAMPLED_ROWS = 96
_ROUNDING_ERROR = 0.21  # the relative error of rounding, as a root mean square, over the spacing at 1
_AXES = {  # of each tensor as the layer holds it
    "input": ("token", "channel"),
    "gradient": ("token", "channel"),
    "weight": ("output channel", "input channel"),
}


class Products(Probe):
    check, pace, at = "products", Pace.RANGES, At.PASSES

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._mode, layers = (
            MODES[self.subject.spec.precision].quantised or "",
            quantised_in(self.subject.model),
        )
        self._seen: list[ProductCheck] = []
        if layers is not None and self._mode:
            sizes = {name: math.prod(sizes_of(layer)) for name, layer in layers.taken.items()}
            self.measured.quantised = Quantised(sizes, layers.left_out)
            if self.subject.ranks.device.type == "cuda":
                self.measured.warn(
                    f"{self._mode} is emulated on a GPU too, so the time and peak memory measured are above "
                    "those of real kernels. `orchestrate plan` predicts theirs."
                )

    def applies(self) -> bool:
        return self.measured.quantised is not None

    def computing(self) -> AbstractContextManager[Any]:
        def look(multiplied: Multiplied) -> None:
            if found := check(multiplied, QUANTISATIONS[self._mode], self.watch.step):
                self._seen.append(found)

        return products.observed(look)

    def look(self) -> Found:
        measured = self.measured
        assert measured.quantised
        limit = QUANTISATIONS[self._mode].limit
        kept = {(one.module, one.product): one for one in measured.quantised.checks}
        for found in chain.from_iterable(self.subject.ranks.gather(self._seen)):
            known = kept.setdefault((found.module, found.product), found)
            if known.error <= limit and found.error > known.error:
                kept[found.module, found.product] = found
        self._seen = []
        measured.quantised = replace(measured.quantised, checks=list(kept.values()))
        return ()


def check(multiplied: Multiplied, recipe: Quantisation, step: int) -> ProductCheck | None:
    """None where the operands are not finite. It is made on a sample of the result's rows and columns."""
    picks = [_picked(len(operand), operand.device) for operand in multiplied.exact]
    exact = [operand[rows].float() for operand, rows in zip(multiplied.exact, picks, strict=True)]
    rounded = [operand[rows] for operand, rows in zip(multiplied.quantised, picks, strict=True)]
    casts, expected = recipe.casts(multiplied.product), exact[0] @ exact[1].t()
    if not expected.isfinite().all():
        return None
    error = _error(rounded, expected)
    if multiplied.product != FORWARD:
        error /= _magnification(exact, casts, expected)
    flushed = max(map(_flushed, exact, rounded))
    saturated = max(map(_saturated, multiplied.exact, casts))
    found = ProductCheck(multiplied.module, multiplied.product, step, error, flushed, saturated)
    return replace(found, outlier=_outlier(multiplied)) if error > recipe.limit / 2 else found


@lru_cache(maxsize=256)
def _picked(count: int, device: torch.device) -> Tensor:
    """Drawn, since a fixed stride may meet the same token of every sequence."""
    rows = np.sort(np.random.default_rng(0).permutation(count)[:_SAMPLED_ROWS])
    return torch.from_numpy(rows).to(device)


def _error(operands: list[Tensor], expected: Tensor) -> float:
    """An outlier row hides in every column, and an outlier column in every row, so both are looked at."""
    wrong = (operands[0] @ operands[1].t() - expected).double().square()
    sizes, medians = expected.double().square(), [0.0]
    for dim in (0, 1):
        size = sizes.sum(dim)
        errors = (wrong.sum(dim) / size)[size > 0]  # padding's gradients are zero, and do not count
        if len(errors):
            medians.append(float(errors.median()) ** 0.5)
    return max(medians)


def _magnification(exact: list[Tensor], casts: tuple[Cast, Cast], expected: Tensor) -> float:
    """By how much a gradient's terms cancel, as they do where a batch's embeddings are alike.

    That blows up the noise that all layers share. It shows in a format with the same digits and any range.
    """
    boundless = [replace(cast.format, smallest_normal=2.0**-100, largest=2.0**100) for cast in casts]
    usual = math.hypot(*(_ROUNDING_ERROR * 2.0**-each.mantissa_bits for each in boundless))
    return max(1.0, _error(list(map(rounding.rounded, exact, boundless)), expected) / usual)


def _flushed(exact: Tensor, rounded: Tensor) -> float:
    count = int(exact.count_nonzero())
    return 1 - int(rounded.count_nonzero()) / count if count else 0.0


def _saturated(operand: Tensor, cast: Cast) -> float:
    """Other scales are made to fit the largest value. A nested one is rounded, and may fall short."""
    if cast.scaling != "nested":
        return 0.0
    values, _ = rounding.scaled(operand, cast)
    return int((values.abs_() > cast.format.largest).count_nonzero()) / operand.numel()


def _outlier(multiplied: Multiplied) -> str:
    """The token or channel that stands out most in either operand, in words."""
    left, right = multiplied.given
    held = (
        left.t() if multiplied.product == WEIGHT_GRADIENT else left,
        right if multiplied.product == FORWARD else right.t(),
    )
    candidates = []
    for role, operand in zip(OPERANDS[multiplied.product], held, strict=True):
        for dim, axis in enumerate(_AXES[role]):
            peaks = operand.abs().amax(1 - dim).float()
            if peaks.any():
                ratio = float(peaks.max() / peaks[peaks > 0].median())
                candidates.append((ratio, role, _place(axis, int(peaks.argmax()), multiplied)))
    ratio, role, _ = max(candidates, default=(0.0, "", ""))
    if ratio < thresholds.OUTLIER_RATIO:
        return ""
    # One large value stands out along both axes.
    places = [place for other, whose, place in candidates if whose == role and other > ratio**0.5]
    return f"{' and '.join(places)} of its {role}, {ratio:.2g} times the typical one"


def _place(axis: str, index: int, multiplied: Multiplied) -> str:
    if axis != "token" or len(multiplied.tokens) < 2:
        return f"{axis} {index}"
    position = [int(each) for each in np.unravel_index(index, multiplied.tokens)]
    return f"token {position[-1]} (at {position})"
