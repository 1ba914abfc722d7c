"""What to use: a row for each variant of each recipe."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ...definitions import Trial
from ...judging.budget import usable_bytes
from ...judging.recommendations import Recommendation, variant_of
from ...judging.results import Result, Results
from ...workers.schema import thresholds
from ...workers.schema.vocabulary import Status, Verdict
from ..matrix import Cell, Matrix
from ..wording import command_line, override, overrides_of, rivals, size


@dataclass(frozen=True)
class Repaired:
    """A set-up that trains once it has its fix."""

    result: Result
    overrides: str  # the set-up's own, with the fix's
    peak_bytes: int


@dataclass(frozen=True)
class Advice:
    recipe: str
    variant: str
    data: list[str]  # what its trials trained on
    result: Result | None = None
    overrides: str = ""
    memory_change: str = ""  # against plain fp32
    time_change: str = ""
    ties: list[str] = field(default_factory=list)
    why_none: str = ""
    repaired: Repaired | None = None  # where one takes less memory, or nothing else trains


def variant_name(trial: Trial) -> str:
    """Equal for the trials of a recipe that compete with each other."""
    return _written(variant_of(trial))


def _written(settings: dict[str, Any]) -> str:
    return " ".join(override(key, settings[key]) for key in sorted(settings))


def advice_of(results: Results, matrix: Matrix) -> list[Advice]:
    competing: dict[tuple[str, str], list[Cell]] = defaultdict(list)
    for recipe in matrix.rows:
        for cell in matrix.cells(recipe):
            competing[recipe, variant_name(cell.trial)].append(cell)
    recommended = {(each.recipe, _written(each.settings)): each for each in results.recommendations}
    return [
        _advice(cells, recommended.get(key), results)
        for key, cells in competing.items()
        if not all(trial.added for cell in cells for trial in cell.trials)
    ]


def _advice(cells: list[Cell], recommendation: Recommendation | None, results: Results) -> Advice:
    recipe, variant, budget = cells[0].trial.recipe, variant_name(cells[0].trial), results.sweep.memory
    data = sorted({source for cell in cells for r in cell.results if (source := r.measured.data_source)})
    if recommendation is None or (chosen := recommendation.result) is None:
        repaired = _smallest_repaired(cells, None, budget)
        return Advice(recipe, variant, data, why_none=_why_none(cells, budget), repaired=repaired)
    baseline = _baseline(chosen, cells) or results.twin_of(chosen)
    return Advice(
        recipe,
        variant,
        data,
        chosen,
        overrides=command_line(overrides_of(chosen.trial)),
        memory_change=_change(chosen, baseline, "peak_bytes"),
        time_change=_change(chosen, baseline, "step_seconds"),
        ties=rivals(chosen.trial, [result.trial for result in recommendation.tied_with]),
        repaired=_smallest_repaired(cells, chosen, budget),
    )


def _smallest_repaired(cells: list[Cell], chosen: Result | None, budget: int | None) -> Repaired | None:
    """The repaired set-up with the least memory, if it fits the budget and takes less than `chosen`."""
    found = list(filter(None, map(_repaired, cells)))
    if budget:
        found = [one for one in found if one.peak_bytes <= usable_bytes(budget)]
    if chosen:
        worth_it = (chosen.metrics["peak_bytes"] or 0) / thresholds.SAME_MEMORY
        found = [one for one in found if one.peak_bytes < worth_it]
    return min(found, key=lambda one: one.peak_bytes, default=None)


def _repaired(cell: Cell) -> Repaired | None:
    """None unless every seed has finished, and one verified fix cures all those that failed."""
    failed = [result for result in cell.results if not result.holds]
    fixes = [result.fix for result in failed if result.fix and result.fix.verified and result.fix.peak_bytes]
    all_cured = len(cell.results) == len(cell.trials) and len(fixes) == len(failed)
    if not all_cured or len({tuple(fix.overrides) for fix in fixes}) != 1:
        return None
    by_key = {word.partition("=")[0]: word for word in [*overrides_of(cell.trial), *fixes[0].overrides]}
    return Repaired(failed[0], command_line(list(by_key.values())), max(fix.peak_bytes or 0 for fix in fixes))


def _baseline(chosen: Result, cells: list[Cell]) -> Result | None:
    """Unwrapped fp32 on one device, with the same model, data and training settings."""
    spec = chosen.trial.spec
    for result in (result for cell in cells for result in cell.results):
        other = result.trial.spec
        plain = other.is_reference and result.trial.wrap == "none" and other.world_size == 1
        if plain and (other.model, other.data, other.train) == (spec.model, spec.data, spec.train):
            return result
    return None


def _change(chosen: Result, baseline: Result | None, metric: str) -> str:
    if baseline is None or baseline.measured.status != Status.FINISHED:
        return ""
    own, theirs = chosen.metrics[metric], baseline.metrics[metric]
    if not own or not theirs or overrides_of(baseline.trial) == overrides_of(chosen.trial):
        return ""
    mode = baseline.trial.spec.precision
    name = mode if baseline.trial.wrap == "none" else f"{mode} {baseline.trial.wrap}"
    change = round(100 * (own / theirs - 1))
    return f"{abs(change)}% {'more' if change > 0 else 'less'} than {name}" if change else f"as {name}"


def _why_none(cells: list[Cell], budget: int | None) -> str:
    if any(len(cell.results) < len(cell.trials) for cell in cells):
        return "Nothing to recommend yet: some trials have not finished."
    if budget and any(cell.result and cell.result.holds for cell in cells):
        return f"No set-up that holds fits the budget of {size(budget)}."
    if any(cell.verdict == Verdict.STABLE and cell.result and cell.result.unseen for cell in cells):
        return "A set-up is stable, but some of its checks were skipped."
    if any(cell.verdict == Verdict.STABLE for cell in cells):
        return "No stable set-up is expected to hold in the long run."
    if all(cell.verdict == Verdict.SKIPPED for cell in cells):
        return "Every trial was skipped."
    if any(len(cell.trials) > 1 for cell in cells):
        return "No set-up was stable on every seed."
    return "No set-up was stable."
