"""Finds the largest batch that fits, with few traces."""

from collections.abc import Callable

import numpy as np

_LARGEST_BATCH = 2**24


def most_units(peak: Callable[[int], int], peaks: dict[int, int], budget: int, traceable: int) -> int:
    """The largest count whose peak is within the budget: exactly up to 100, and to 1% above."""
    fits, too_many = 0, _LARGEST_BATCH
    units = next(iter(peaks))
    while True:
        fits, too_many = (units, too_many) if peaks[units] <= budget else (fits, units)
        step = max(1, fits // 100)
        if too_many - fits <= step:
            return fits
        if fits >= traceable:
            sizes = (fits // 4, fits // 2, fits)
            return _extrapolated({size: peaks.get(size) or peak(size) for size in sizes}, budget)
        # Memory is close to linear in the batch, so a line through the last two points lands near.
        (one, first), (other, second) = [(0, 0), *peaks.items()][-2:]
        slope = (second - first) / (other - one)
        guess = int(other + (budget - second) / slope) if slope > 0 else other * 16 if fits else 1
        if len(peaks) > 6 and too_many <= traceable:  # it is not, as where the update sets the peak
            guess = (fits + too_many) // 2
        units = max(fits + step, min(guess, too_many - 1, traceable))
        peaks[units] = peak(units)


def _extrapolated(peaks: dict[int, int], budget: int) -> int:
    """Along a parabola, since a contrastive loss grows with the square of the batch."""
    square, linear, constant = np.polyfit(list(peaks), list(peaks.values()), 2)
    sizes = np.geomspace(max(peaks), _LARGEST_BATCH, 4000).round()
    within = max(square, 0.0) * sizes**2 + linear * sizes + constant <= budget
    return int(sizes[within].max(initial=max(peaks)))
