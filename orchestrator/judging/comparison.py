"""What changed between two sweeps, beyond noise. docs/results.md gives the rules."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import stdev
from typing import Any

from ..definitions import Trial
from ..errors import InputError
from ..workers.schema import thresholds
from ..workers.schema.vocabulary import Status, Verdict
from . import curves
from .results import Result, Results, set_up_of

_BEST_FIRST = {"stable": 0, "inconclusive": 1, "skipped": 1, "degraded": 2, "broken": 3, "error": 4}
_MEMORY_NOISE = 0.05  # of the peak: as far as our own prediction of it may be off
_HEADROOM_NOISE = 2.0  # a factor: one bit of the exponent
_AMPLE_HEADROOM = 100.0  # losing some does no harm while this much is left
_BOUNDLESS_HEADROOM = 1e9  # only a format with fp32's range has so much, and there a change means nothing


@dataclass(frozen=True)
class Change:
    what: str  # verdict, outlook, checks, loss, headroom or memory
    old: Any
    new: Any
    direction: str  # worse, better or changed


@dataclass(frozen=True)
class Comparison:
    changed: list[tuple[Trial, list[Change]]]
    compared: int
    only_old: list[Trial]
    only_new: list[Trial]

    @property
    def worse(self) -> list[Trial]:
        return [trial for trial, changes in self.changed if any(c.direction == "worse" for c in changes)]


def compare(old: Results, new: Results) -> Comparison:
    """Pairs trials by their place in the grid, since any edit changes their ids."""
    one_recipe_each = all(len({trial.recipe for trial in side.sweep.trials}) == 1 for side in (old, new))

    def place(trial: Trial) -> tuple[Any, ...]:
        recipe, *set_up = set_up_of(trial)
        return "" if one_recipe_each else recipe, *set_up, trial.spec.seed

    before = {place(result.trial): result for result in old.finished}
    after = {place(trial): trial for trial in new.sweep.trials}
    shared = [key for key in after if key in before]
    if not shared:
        raise InputError(
            f"No finished trial of {old.store.folder} has the recipe, precision, wrap, seed and axes of one "
            f"in {new.store.folder}, so there is nothing to compare."
        )
    changed = []
    for key in shared:
        if result := new.by_id.get(after[key].id):
            seeds = [other for other_key, other in before.items() if other_key[:-1] == key[:-1]]
            changes = list(_changes(before[key], result, seeds))
        else:
            changes = [Change("verdict", before[key].verdict, "unfinished", "worse")]
        if changes:
            changed.append((after[key], changes))
    only_old = [result.trial for key, result in before.items() if key not in after]
    return Comparison(changed, len(shared), only_old, [t for key, t in after.items() if key not in before])


def _changes(old: Result, new: Result, old_seeds: list[Result]) -> Iterator[Change]:
    if old.verdict != new.verdict:
        yield Change(
            "verdict", old.verdict, new.verdict, _way(_BEST_FIRST[new.verdict] - _BEST_FIRST[old.verdict])
        )
    elif old.judgement.fault and new.judgement.fault:
        faults = old.judgement.fault, new.judgement.fault
        if len({(fault.kind, fault.module) for fault in faults}) > 1:
            yield Change("fault", *faults, "changed")
    if not old.measured.status == new.measured.status == Status.FINISHED:
        return  # the figures of a run that broke off say nothing more
    if old.verdict == new.verdict == Verdict.STABLE and bool(old.outlook) != bool(new.outlook):
        yield Change("outlook", old.outlook, new.outlook, "worse" if new.outlook else "better")
    if old.holds and new.verdict == Verdict.STABLE and new.unseen:
        yield Change(
            "checks", "none skipped", f"{', '.join(check.name for check in new.unseen)} skipped", "worse"
        )
    yield from _loss(old, new, old_seeds)
    was, now = old.metrics["headroom"], new.metrics["headroom"]
    if was and now and min(was, now) < _BOUNDLESS_HEADROOM and max(was / now, now / was) > _HEADROOM_NOISE:
        yield Change("headroom", was, now, _way(was - now) if min(was, now) < _AMPLE_HEADROOM else "changed")
    was, now = old.metrics["peak_bytes"], new.metrics["peak_bytes"]
    if was and now and abs(now - was) > _MEMORY_NOISE * was:
        yield Change("memory", was, now, _way(now - was) if old.emulated == new.emulated else "changed")


def _loss(old: Result, new: Result, old_seeds: list[Result]) -> Iterator[Change]:
    """Over the steps that both ran. The noise is the largest of the estimates that the folders allow."""
    gap = curves.gap(new.measured, old.measured, ())
    if gap is None:
        return
    steps = min(len(old.measured.losses), len(new.measured.losses))
    was, now = old.measured.losses[:steps], new.measured.losses[:steps]
    noises = [old.metrics["twin_noise"] or 0.0, new.metrics["twin_noise"] or 0.0]
    differences = [b - a for a, b in zip(was, now, strict=True)][-thresholds.comparison_window(steps) :]
    if len(differences) > 1:  # large where an edit has changed the batches
        noises.append(stdev(differences) / math.sqrt(len(differences)))
    finals = [curves.final_loss(r.measured.losses[:steps]) for r in old_seeds if r.verdict == Verdict.STABLE]
    if len(finals) > 1:
        noises.append(stdev(finals))
    if abs(gap.value) > max(gap.floor, thresholds.NOISE_MULTIPLE * max(noises)):
        yield Change("loss", curves.final_loss(was), curves.final_loss(now), _way(gap.value))


def _way(rise: float) -> str:
    if rise == 0:
        return "changed"
    return "worse" if rise > 0 else "better"
