"""The page of `compare`: for each pair, both curves and the step at which they part."""

from typing import Any

from ...judging.comparison import Comparison, Pair
from ...judging.curves import kept_steps
from ...judging.results import Results
from .. import changes
from . import series
from .layout import filled


def render_comparison(comparison: Comparison, old: Results, new: Results) -> str:
    pairs = sorted(comparison.pairs, key=lambda pair: (not pair.is_worse, pair.parting.first is None))
    most = series.Allowance.among(len(pairs)).points
    return filled(
        "pairs.html",
        ("pairs.js",),
        {"pairs": [_curves(pair, most) for pair in pairs]},
        folders=[str(side.store.folder) for side in (old, new)],
        comparison=comparison,
        pairs=pairs,
        changes=changes,
    )


def _curves(pair: Pair, most: int) -> dict[str, Any]:
    """On one axis of steps, on which a resumed run starts where it goes on."""
    parting, losses = pair.parting, dict[str, dict[int, float]]()
    for side, result in (("old", pair.old), ("new", pair.new)):
        first = parting.first_step + parting.shift * (parting.resumed == side)
        losses[side] = {}
        if result:
            losses[side] = dict(zip(kept_steps(result.measured, first), result.measured.losses, strict=True))
    losses["gap"] = {
        step: new - losses["old"][step] for step, new in losses["new"].items() if step in losses["old"]
    }
    curves = {
        name: series.noisy_curve(list(by_step), list(by_step.values()), most) if by_step else None
        for name, by_step in losses.items()
    }
    return curves | {"partedAt": parting.first and parting.first.step, "resumedAt": parting.resumed_at}
