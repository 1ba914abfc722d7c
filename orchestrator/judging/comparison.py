"""What changed between two sweeps or watched runs, beyond noise. docs/compare.md gives the rules."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from statistics import stdev
from typing import Any

from ..definitions import Trial
from ..errors import InputError
from ..workers.schema import thresholds
from ..workers.schema.records import Measurements
from ..workers.schema.vocabulary import Status, Verdict
from . import curves
from .parting import Parting, parting_of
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
class Pair:
    old: Result
    trial: Trial  # NEW's
    new: Result | None  # None until it has finished
    changes: list[Change]
    parting: Parting

    @property
    def is_worse(self) -> bool:
        return any(change.direction == "worse" for change in self.changes)


@dataclass(frozen=True)
class Comparison:
    pairs: list[Pair]
    only_old: list[Trial]
    only_new: list[Trial]

    @property
    def changed(self) -> list[tuple[Trial, list[Change]]]:
        return [(pair.trial, pair.changes) for pair in self.pairs if pair.changes]

    @property
    def worse(self) -> list[Trial]:
        return [pair.trial for pair in self.pairs if pair.is_worse]


def compare(old: Results, new: Results) -> Comparison:
    """Pairs trials by their place in the grid, since any edit changes their ids."""
    for place in _places(old, new):
        before = {place(result.trial): result for result in reversed(old.finished)}
        after = {place(trial): trial for trial in reversed(new.sweep.trials)}
        if before.keys() & after.keys():
            break
    else:
        raise InputError(
            f"No finished trial of {old.store.folder} has the recipe, precision and seed of one "
            f"in {new.store.folder}, so there is nothing to compare."
        )
    pairs = []
    for key, trial in reversed(after.items()):
        if key not in before:
            continue
        was, now = before[key], new.by_id.get(trial.id)
        if now is None:
            changes = [Change("verdict", was.verdict, "unfinished", "worse")]
            pairs.append(Pair(was, trial, None, changes, Parting(unseen=["NEW has not finished it."])))
            continue
        seeds = [other for other_key, other in before.items() if other_key[:-1] == key[:-1]]
        parting = parting_of(was, now)
        pairs.append(Pair(was, trial, now, list(_changes(was, now, seeds, parting)), parting))
    paired_old, paired_new = {pair.old.trial.id for pair in pairs}, {pair.trial.id for pair in pairs}
    only_old = [result.trial for result in old.finished if result.trial.id not in paired_old]
    return Comparison(pairs, only_old, [trial for trial in new.sweep.trials if trial.id not in paired_new])


def _places(old: Results, new: Results) -> Iterator[Callable[[Trial], tuple[Any, ...]]]:
    """Ways to pair trials, the strictest first. The seed comes last in each."""
    sides = old.sweep.trials, new.sweep.trials
    one_recipe_each = all(len({trial.recipe for trial in trials}) == 1 for trials in sides)

    def recipe(trial: Trial) -> str:
        return "" if one_recipe_each else trial.recipe

    def on_any_ranks(trial: Trial) -> tuple[Any, ...]:
        return recipe(trial), trial.spec.precision, trial.spec.seed

    yield lambda trial: (recipe(trial), *set_up_of(trial)[1:], trial.spec.seed)
    if all(len(set(map(on_any_ranks, trials))) == len(trials) for trials in sides):
        yield on_any_ranks
    if all(len(trials) == 1 for trials in sides):
        yield lambda trial: ()


def _changes(old: Result, new: Result, old_seeds: list[Result], parting: Parting) -> Iterator[Change]:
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
    is_alike = set_up_of(old.trial)[1:] == set_up_of(new.trial)[1:]  # or it has other checks and other memory
    if is_alike and old.holds and new.verdict == Verdict.STABLE and new.unseen:
        yield Change(
            "checks", "none skipped", f"{', '.join(check.name for check in new.unseen)} skipped", "worse"
        )
    yield from _loss(old, new, old_seeds, parting)
    was, now = old.metrics["headroom"], new.metrics["headroom"]
    if was and now and min(was, now) < _BOUNDLESS_HEADROOM and max(was / now, now / was) > _HEADROOM_NOISE:
        yield Change("headroom", was, now, _way(was - now) if min(was, now) < _AMPLE_HEADROOM else "changed")
    was, now = old.metrics["peak_bytes"], new.metrics["peak_bytes"]
    if was and now and abs(now - was) > _MEMORY_NOISE * was:
        is_comparable = is_alike and old.emulated == new.emulated
        yield Change("memory", was, now, _way(now - was) if is_comparable else "changed")


def _at_shared_steps(old: Measurements, new: Measurements, parting: Parting) -> list[Measurements]:
    firsts = [parting.shift * (parting.resumed == side) for side in ("old", "new")]
    steps = list(map(curves.kept_steps, (old, new), firsts))
    shared = [step for step in steps[0] if step in steps[1]]
    return [
        replace(
            run,
            losses=[run.losses[own.index(step)] for step in shared],
            applied=[run.applied[own.index(step)] for step in shared],
        )
        for run, own in zip((old, new), steps, strict=True)
    ]


def _loss(old: Result, new: Result, old_seeds: list[Result], parting: Parting) -> Iterator[Change]:
    """Over the steps that both ran. The noise is the largest of the estimates that the folders allow."""
    before, after = _at_shared_steps(old.measured, new.measured, parting)
    gap = curves.gap(after, before, ())
    if gap is None:
        return
    was, now, steps = before.losses, after.losses, len(before.losses)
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
