"""Two sweeps side by side, for a terminal."""

from collections.abc import Callable
from typing import Any

from ..judging.comparison import Comparison
from . import wording
from .table import paragraph

_WRITTEN: dict[str, Callable[[Any], str]] = {
    "verdict": str,
    "checks": str,
    "fault": wording.place,
    "outlook": lambda outlook: wording.place(outlook) if outlook else "none",
    "loss": "{:.4g}".format,
    "headroom": "{:.3g}x".format,
    "memory": wording.size,
}


def changes_table(comparison: Comparison) -> str:
    lines = []
    for trial, changes in comparison.changed:
        lines.append(paragraph(wording.title(trial), rest="    "))
        for change in changes:
            old, new = map(_WRITTEN[change.what], (change.old, change.new))
            lines.append(paragraph(f"{old} -> {new}", f"  {change.direction:<8} {change.what:<9}"))
    for side, trials in (("OLD", comparison.only_old), ("NEW", comparison.only_new)):
        if trials:
            lines.append(paragraph(f"Only in {side}: {'; '.join(map(wording.title, trials))}.", rest="    "))
    compared = wording.counted(comparison.compared, "trial")
    if comparison.worse:
        conclusion = f"NEW is worse in {len(comparison.worse):,} of {compared}."
    elif comparison.changed:
        conclusion = f"NEW is worse in none of {compared}."
    else:
        conclusion = f"Nothing changed beyond noise in {compared}."
    return "\n".join([*lines, "", conclusion]).lstrip("\n")
