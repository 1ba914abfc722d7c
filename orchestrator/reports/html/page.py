"""Fills the page's template. The tables are plain HTML; a script adds the charts and the open trial."""

from collections import Counter
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from jinja2.utils import htmlsafe_json_dumps

from ...judging.results import Results
from ...workers.schema import serial
from ...workers.schema.modes import MODES
from ...workers.schema.vocabulary import Verdict
from .. import costs, wording
from ..matrix import SIGNS, UNFINISHED, Cell, Matrix, matrix_of
from .advice import advice_of
from .details import FIGURES, Details
from .tradeoffs import tradeoffs_of
from .troubles import is_troubled, outlooks_of, troubles_of

_HERE = Path(__file__).parent
_LIBRARIES = ("d3-7.9.2.min.js", "plot-0.6.19.min.js")
_SCRIPTS = ("elements.js", "charts.js", "trial.js", "address.js", "matrix.js", "report.js")
_MOST_OPEN_ROWS = 30  # with more, each recipe starts folded into one row of counts
_SIGNS = SIGNS | {"outlook": "↘"}


def render(results: Results) -> str:
    matrix = matrix_of(results)
    environment = Environment(
        loader=FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(
        sweep=results.sweep,
        folder=results.store.folder.resolve().name,
        counts=results.counts | ({UNFINISHED: len(results.unfinished)} if results.unfinished else {}),
        on_cpu=any(trial.spec.device == "cpu" for trial in results.sweep.trials),
        watched=any(trial.watched for trial in results.sweep.trials),
        advice=advice_of(results, matrix),
        recommended=set(_recommended_ids(results)),
        troubles=troubles_of(results),
        outlooks=outlooks_of(results),
        matrix=matrix,
        folded=sum(map(len, matrix.rows.values())) > _MOST_OPEN_ROWS,
        tally=_tally,
        search_text=_search_text,
        is_troubled=is_troubled,
        signs=_SIGNS,
        state_of=_state,
        wording=wording,
        costs=costs,
        predicted=results.ranks_by_prediction,
        data=htmlsafe_json_dumps(_data(results, matrix), serial.dumps, separators=(",", ":")),
        style=_read("templates", "report.css"),
        licences=_read("vendor", "d3-LICENSE.txt", "plot-LICENSE.txt"),
        libraries=_read("vendor", *_LIBRARIES),
        script=_read("templates", *_SCRIPTS),
    )


def _read(folder: str, *names: str) -> str:
    return "\n".join((_HERE / folder / name).read_text(encoding="utf-8") for name in names)


def _recommended_ids(results: Results) -> list[str]:
    chosen = [each.result.trial for each in results.recommendations if each.result]
    return [trial.id for trial in chosen if not trial.watched]


def _tally(rows: dict[str, dict[str, Cell]], precision: str) -> dict[str, int]:
    counts = Counter(_state(row[precision]) for row in rows.values() if precision in row)
    return {state: counts[state] for state in _SIGNS if state in counts}


def _state(cell: Cell) -> str:
    """Its verdict, or "outlook" where it is stable only so far."""
    return (
        "outlook" if cell.result and cell.verdict == Verdict.STABLE and cell.result.outlook else cell.verdict
    )


def _search_text(cell: Cell) -> str:
    """What the filter looks through: the set-up, and the verdict, fault, outlook and fix of every seed."""
    trial = cell.trial
    words = [trial.recipe, wording.variant(trial), trial.spec.precision, cell.verdict]
    for result in cell.results:
        if fault := result.judgement.fault:
            words += [wording.place(fault), fault.op, fault.source]
        if result.outlook:
            words += ["outlook", wording.place(result.outlook)]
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
        "tradeoffs": [
            {"recipe": recipe, "perRow": found.per_row, "points": found.points}
            for recipe, found in tradeoffs.items()
            if found.points
        ],
    }
