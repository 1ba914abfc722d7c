"""A trial's run as curves, figures and texts, which is all that TensorBoard and MLflow can hold."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..judging.results import Results
from ..redaction import hidden
from ..reports.wording import account
from ..workers.schema import serial
from .content import content_of, heading_of


@dataclass(frozen=True)
class PlainRun:
    trial: str
    name: str
    config: dict[str, str | float]
    curves: dict[str, dict[int, float]]  # each by step
    figures: dict[str, float]
    texts: dict[str, str]  # empty where there is nothing to say


def plain_runs(results: Results) -> Iterator[PlainRun]:
    chosen = {each.result.trial.id for each in results.recommendations if each.result}
    for result in results.finished:
        heading = heading_of(results.sweep, result.trial)
        content = content_of(result, results.store.measurements(result.trial.twin))
        curves: dict[str, dict[int, float]] = defaultdict(dict)
        for row in content.rows:
            for name, value in row.items():
                if name != "step":
                    curves[name][row["step"]] = float(value)
        summary = {key: value for key, value in content.summary.items() if key not in (*heading.config, "id")}
        summary["findings"] = "\n\n".join(map(account, result.findings))
        summary["recommended"] = result.trial.id in chosen
        config = {key: _plain(value) for key, value in heading.config.items() if value is not None}
        figures = {f"summary/{key}": float(value) for key, value in summary.items() if _is_a_number(value)}
        texts = {key: str(_plain(value)) for key, value in summary.items() if not _is_a_number(value)}
        yield PlainRun(
            result.trial.id, hidden(heading.name), hidden(config), dict(curves), figures, hidden(texts)
        )


def _is_a_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _plain(value: Any) -> Any:
    if value is None:
        return ""
    if isinstance(value, str):
        return str(value)  # no enum
    return value if _is_a_number(value) else serial.dumps(value)
