"""Results as Python objects, with the fields of the JSON. docs/python.md describes them."""

import html
import json
from pathlib import Path
from typing import Any

from ..judging.results import Results
from .data import as_json
from .table import as_table

_NUMERIC = ("losses", "metrics", "per_step", "validation")  # where "nan" is a number, and no one's name
_NOT_FINITE = ("nan", "inf", "-inf")


class Record(dict[str, Any]):
    """An object of the JSON. Its keys are attributes too."""

    def __getattribute__(self, name: str) -> Any:
        """A key comes before a method of the same name, as a curve has `values`."""
        if dict.__contains__(self, name):
            return self[name]
        return super().__getattribute__(name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]


class FaultRecord(Record):
    kind: str
    module: str
    op: str
    phase: str
    step: int
    source: str
    message: str


class TrialRecord(Record):
    id: str
    recipe: str
    precision: str
    wrap: str
    verdict: str
    reason: str
    fault: FaultRecord | None
    outlook: FaultRecord | None
    findings: list[Record]
    spikes: list[Record]
    checks: list[Record]
    ended: str | None
    warnings: list[str]
    losses: list[float]
    metrics: Record
    fix: Record | None


class Report:
    """A sweep folder, judged. Each key of `orchestrate report --format json` is an attribute."""

    trials: list[TrialRecord]
    recommended: dict[str, str]  # for each recipe that has one, the id of its cheapest sound trial
    unfinished: list[str]

    def __init__(self, results: Results) -> None:
        self.folder: Path = results.store.folder.absolute()
        self._json, self._table = as_json(results), as_table(results)
        vars(self).update(_converted(json.loads(self._json)))

    def __getattr__(self, name: str) -> Any:
        """Lets a type checker accept the keys that are not declared above."""
        raise AttributeError(f"A report has no {name!r}. docs/results.md lists its fields.")

    def to_json(self) -> str:
        """Returns what `orchestrate report --format json` prints."""
        return self._json

    def __repr__(self) -> str:
        return self._table

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self._table)}</pre>"


def _converted(value: Any, key: str = "", numeric: bool = False) -> Any:
    numeric = numeric or key in _NUMERIC
    if isinstance(value, list):
        return [_converted(item, key, numeric) for item in value]
    if isinstance(value, dict):
        kind = {"trials": TrialRecord, "fault": FaultRecord, "outlook": FaultRecord}.get(key, Record)
        return kind({name: _converted(item, name, numeric) for name, item in value.items()})
    return float(value) if numeric and value in _NOT_FINITE else value
