"""What the sweep's summary run holds, as plain data."""

from dataclasses import dataclass
from typing import Any

from ..definitions import Sweep
from ..judging.results import Results
from ..judging.verdicts import VERDICTS
from ..reports.data import flat_row
from ..reports.html.advice import Advice, advice_of
from ..reports.html.tradeoffs import tradeoffs_of
from ..reports.matrix import SIGNS, Cell, matrix_of
from ..reports.wording import account, command_line, heading, overrides_of, place
from ..workers.schema.vocabulary import Severity
from .content import Content, Heading, Row, sweep_config

CHART = "memory_against_time"


@dataclass(frozen=True)
class Overview:
    content: Content
    tables: dict[str, list[Row]]
    points: list[Row]
    time_column: str


def overview_heading(sweep: Sweep) -> Heading:
    config = sweep_config(sweep) | {"name": sweep.name, **vars(sweep.machine)}
    return Heading(f"{sweep.id}-summary", f"{sweep.name} summary", "summary", config)


def time_column(results: Results) -> str:
    return "cpu_seconds_not_gpu_speed" if any(result.emulated for result in results.finished) else "seconds"


def overview_of(results: Results) -> Overview:
    matrix, recommended = matrix_of(results), results.recommended
    chosen = {each.result.trial.id for each in results.recommendations if each.result}
    overrides = {recipe: command_line(overrides_of(result.trial)) for recipe, result in recommended.items()}
    emulated = any(result.emulated for result in results.finished)
    time = time_column(results)
    summary: dict[str, Any] = {f"count/{verdict}": results.counts.get(verdict, 0) for verdict in VERDICTS}
    summary["count/unfinished"] = len(results.unfinished)
    summary["count/outlook"] = sum(result.outlook is not None for result in results.finished)
    summary |= {f"recommended/{recipe}": overrides.get(recipe) for recipe in matrix.rows}
    tables: dict[str, list[Row]] = {
        "recommendations": [_advice_row(advice) for advice in advice_of(results, matrix)],
        "verdicts": [
            {"recipe": recipe, "variant": variant}
            | {mode: _text(row.get(mode)) for mode in matrix.precisions}
            for recipe, rows in matrix.rows.items()
            for variant, row in rows.items()
        ],
        "results": [flat_row(r) | {"recommended": r.trial.id in chosen} for r in results.finished],
    }
    tradeoffs = {recipe: tradeoffs_of(matrix.cells(recipe)) for recipe in matrix.rows}
    points = [
        {"recipe": recipe, "set_up": point.label, "verdict": point.verdict, "pareto": point.on_front}
        | {"peak_bytes": point.peak_bytes, time: point.seconds}
        | {"time_of": "one row, on all devices" if found.per_row else "one step"}
        for recipe, found in tradeoffs.items()
        for point in found.points
    ]
    alerts = {
        f"{result.trial.recipe}: {heading(finding)}": account(finding)
        for result, finding in results.findings
        if finding.severity == Severity.FAULT
    }
    content = Content([], summary, ["summary", "emulated"] if emulated else ["summary"], alerts)
    return Overview(content, tables, points, time)


def _advice_row(advice: Advice) -> Row:
    return {
        "recipe": advice.recipe,
        "variant": advice.variant,
        "overrides": advice.overrides or "no set-up qualifies",
        "note": f"A tie with {', '.join(advice.ties)}." if advice.ties else advice.why_none,
    }


def _text(cell: Cell | None) -> str:
    if cell is None:
        return ""
    fault = cell.result and cell.result.judgement.fault
    verdict = f"{SIGNS[cell.verdict]} {cell.verdict} {cell.seeds}".strip()
    if cell.result and cell.result.unseen:
        verdict += f" (skipped: {', '.join(check.name for check in cell.result.unseen)})"
    if fault:
        return f"{verdict}: {place(fault)}"
    outlook = cell.result and cell.result.outlook
    return f"{verdict}; outlook: {place(outlook)}" if outlook else verdict
