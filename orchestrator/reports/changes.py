"""Two sweeps side by side, for a terminal and as JSON."""

from collections.abc import Callable, Iterator
from typing import Any

from ..judging.comparison import Change, Comparison, Pair
from ..judging.parting import Difference, Parting
from ..store import FORMAT
from ..workers.schema import serial
from . import wording
from .data import labels
from .table import paragraph

_MOST_NAMED = 4  # of the trials of which the same is said
_WRITTEN: dict[str, Callable[[Any], str]] = {
    "verdict": str,
    "checks": str,
    "fault": wording.place,
    "outlook": lambda outlook: wording.place(outlook) if outlook else "none",
    "loss": "{:.4g}".format,
    "headroom": "{:.3g}x".format,
    "memory": wording.size,
}


def written(change: Change) -> str:
    return " -> ".join(map(_WRITTEN[change.what], (change.old, change.new)))


def title_of(pair: Pair) -> str:
    return " against ".join(dict.fromkeys(map(wording.title, (pair.old.trial, pair.trial))))


def describe_difference(found: Difference) -> str:
    place = f"{found.what} in {found.module}" if found.module else found.what
    return f"step {found.step:,}, {place}. {found.message}"


def describe_parting(parting: Parting) -> Iterator[str]:
    """A paragraph for each thing that is known."""
    if parting.resumed:
        other = "OLD" if parting.resumed == "new" else "NEW"
        yield f"{parting.resumed.upper()} resumes {other} at step {parting.resumed_at:,}."
    for found in parting.differences:
        yield f"{'First difference' if found is parting.first else 'Also'}: {describe_difference(found)}"
    if parting.steps and not parting.first:
        steps = f"in the {wording.counted(parting.steps, 'step')} compared"
        if parting.rounding_from is None:
            yield f"No difference {steps}."
        else:
            yield f"No difference beyond rounding {steps}. That begins at step {parting.rounding_from:,}."
    yield from (f"Not compared: {reason}" for reason in parting.unseen)


def conclusion_of(comparison: Comparison) -> str:
    compared = wording.counted(len(comparison.pairs), "trial")
    parted = sum(pair.parting.first is not None for pair in comparison.pairs)
    where = f"The runs part in {parted:,} of {compared}. " if parted else ""
    if comparison.worse:
        return f"{where}NEW is worse in {len(comparison.worse):,} of {compared}."
    if comparison.changed or parted:
        return f"{where}NEW is worse in none of {compared}."
    return f"Nothing changed beyond noise in {compared}."


def changes_table(comparison: Comparison) -> str:
    alike: dict[tuple[str, ...], list[Pair]] = {}
    for pair in comparison.pairs:
        about = [paragraph(written(c), f"  {c.direction:<8} {c.what:<9}") for c in pair.changes]
        about += [paragraph(text, "  ", "    ") for text in describe_parting(pair.parting)]
        alike.setdefault(tuple(about), []).append(pair)
    lines = []
    for said, pairs in alike.items():
        titles = [title_of(pair) for pair in pairs]
        if len(titles) > _MOST_NAMED and not pairs[0].changes:
            titles = [f"{titles[0]} and {len(titles) - 1:,} more"]
        lines += [*(paragraph(title, rest="    ") for title in titles), *said]
    for side, trials in (("OLD", comparison.only_old), ("NEW", comparison.only_new)):
        if trials:
            lines.append(paragraph(f"Only in {side}: {'; '.join(map(wording.title, trials))}.", rest="    "))
    return "\n".join([*lines, "", conclusion_of(comparison)])


def changes_json(comparison: Comparison) -> str:
    return serial.dumps(
        {
            "format": FORMAT,
            "pairs": list(map(_record, comparison.pairs)),
            "only_old": list(map(labels, comparison.only_old)),
            "only_new": list(map(labels, comparison.only_new)),
        }
    )


def _record(pair: Pair) -> dict[str, Any]:
    parting = pair.parting
    differences = [
        {"step": each.step, "what": each.what, "module": each.module, "message": each.message}
        for each in parting.differences
    ]
    return {
        "old": labels(pair.old.trial),
        "new": labels(pair.trial),
        "changes": pair.changes,
        "first_difference": differences[0] if differences else None,
        "other_differences": differences[1:],
        "steps_compared": parting.steps,
        "rounding_from": parting.rounding_from,
        "resumed": {"run": parting.resumed, "step": parting.resumed_at} if parting.resumed else None,
        "not_compared": parting.unseen,
    }
