"""Fills the page's template. The tables are plain HTML; a script adds the charts and the open trial."""

from collections import Counter
from typing import Any

from ...judging.results import Results
from ...workers.schema.modes import MODES
from ...workers.schema.vocabulary import Severity
from .. import costs, explanation, wording
from ..matrix import SIGNS, UNFINISHED, Cell, Matrix, matrix_of
from .advice import advice_of
from .details import FIGURES, Details, state_of, to_copy
from .layout import filled
from .tradeoffs import tradeoffs_of
from .troubles import is_troubled, outlooks_of, skipped_of, troubles_of

_SCRIPTS = ("reach.js", "trial.js", "address.js", "matrix.js", "report.js")
_MOST_OPEN_ROWS = 30  # with more, each recipe starts folded into one row of counts
_MOST_NAMED = 3  # recipes in the heading
_SIGNS = {"stable": "", "outlook": "!", "healed": "✚"} | SIGNS  # an outlook's is the terminal's


def render(results: Results) -> str:
    matrix = matrix_of(results)
    states = Counter(map(state_of, results.finished)) + Counter({UNFINISHED: len(results.unfinished)})
    watched = any(trial.watched for trial in results.sweep.trials)
    return filled(
        "report.html",
        _SCRIPTS,
        _data(results, matrix),
        sweep=results.sweep,
        heading=_heading(list(matrix.rows), watched),
        folder=results.store.folder.resolve().name,
        counts={state: states[state] for state in _SIGNS if state in states},
        on_cpu=any(trial.spec.device == "cpu" for trial in results.sweep.trials),
        watched=watched,
        healed=[result for result in results.finished if state_of(result) == "healed"],
        findings=results.findings,
        severities=Counter(finding.severity == Severity.FAULT for _, finding in results.findings),
        advice=advice_of(results, matrix),
        recommended=set(_recommended_ids(results)),
        troubles=troubles_of(results),
        outlooks=outlooks_of(results),
        spiked=[result for result in results.finished if result.measured.spikes],
        skipped=skipped_of(results),
        matrix=matrix,
        folded=sum(map(len, matrix.rows.values())) > _MOST_OPEN_ROWS,
        tally=_tally,
        own_words=_own_words,
        search_text=_search_text,
        is_troubled=is_troubled,
        signs=_SIGNS,
        state_of=state_of,
        state_of_cell=_state,
        to_copy=lambda result: to_copy(result, results),
        explanation=explanation,
        costs=costs,
        predicted=results.ranks_by_prediction,
    )


def _heading(recipes: list[str], watched: bool) -> str:
    names = [recipe.rpartition("/")[2] or recipe for recipe in recipes]
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return f"{'Run' if watched else 'Sweep'} of {', '.join(names[:_MOST_NAMED])}{more}"


def _recommended_ids(results: Results) -> list[str]:
    chosen = [each.result.trial for each in results.recommendations if each.result]
    return [trial.id for trial in chosen if not trial.watched]


def _tally(rows: dict[str, dict[str, Cell]], precision: str) -> dict[str, int]:
    counts = Counter(_state(row[precision]) for row in rows.values() if precision in row)
    return {state: counts[state] for state in _SIGNS if state in counts}


def _state(cell: Cell) -> str:
    return state_of(cell.result) if cell.result else cell.verdict


def _own_words(cell: Cell) -> str:
    """What the filter matches whole, so that `fp32` does not find a fix that mentions it."""
    mode = cell.trial.spec.precision
    words = [mode, mode.partition("-")[0], cell.verdict, _state(cell), *wording.overrides_of(cell.trial)]
    return " ".join(dict.fromkeys(words)).lower()


def _search_text(cell: Cell) -> str:
    """What else it looks through: the recipe, and all that was found on any seed."""
    trial = cell.trial
    words = [trial.recipe, wording.variant(trial)]
    for result in cell.results:
        if fault := result.judgement.fault:
            words += [wording.place(fault), fault.op, fault.source]
        if result.outlook:
            words += ["outlook", wording.place(result.outlook)]
        words += map(wording.heading, result.findings)
        words += [f"spike {spike.cause} {spike.module}" for spike in result.measured.spikes]
        if result.fix:
            words += result.fix.overrides
    return " ".join(dict.fromkeys(filter(None, words))).lower()


def _data(results: Results, matrix: Matrix) -> dict[str, Any]:
    details = Details(results)
    trials = {trial.id: details.of(trial) for trial in results.sweep.trials}
    cells = {recipe: matrix.cells(recipe) for recipe in matrix.rows}
    tradeoffs = {recipe: tradeoffs_of(found, results.ranks_by_prediction) for recipe, found in cells.items()}
    return {
        "trials": trials,
        "setUps": [[trial.id for trial in cell.trials] for found in cells.values() for cell in found],
        "recommended": _recommended_ids(results),
        "modules": list(details.modules),
        "figures": [
            {"metric": metric, "label": figure.label, "meaning": figure.meaning}
            for metric, figure in FIGURES.items()
        ],
        "formats": {name: mode.format for name, mode in MODES.items()},
        "signs": _SIGNS,
        "reaches": [finding.reach for _, finding in results.findings if finding.reach],
        "tradeoffs": [
            {"recipe": recipe, "perRow": found.per_row, "points": found.points}
            for recipe, found in tradeoffs.items()
            if found.points
        ],
    }
