"""A sweep laid out with a row for each recipe and variant, and a column for each precision."""

from dataclasses import dataclass, field
from functools import cached_property

from ..definitions import Trial
from ..judging.results import Result, Results, worst
from ..workers.schema.modes import MODES
from .wording import variant

UNFINISHED = "unfinished"
SIGNS = {
    "stable": "✓",
    "degraded": "▼",
    "broken": "✕",
    "inconclusive": "?",
    "skipped": "○",
    "error": "⊘",
    UNFINISHED: "…",
}


@dataclass
class Cell:
    """One set-up on all its seeds. The worst of them speaks for it."""

    trials: list[Trial] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)

    @cached_property
    def result(self) -> Result | None:
        return worst(sorted(self.results, key=lambda result: not result.warnings)) if self.results else None

    @property
    def trial(self) -> Trial:
        return self.result.trial if self.result else self.trials[0]

    @property
    def verdict(self) -> str:
        return self.result.verdict if self.result else UNFINISHED

    @property
    def seeds(self) -> str:
        """On how many seeds the verdict holds, such as "2/3"; empty for a single seed."""
        agreeing = sum(result.verdict == self.verdict for result in self.results)
        return f"{agreeing}/{len(self.trials)}" if len(self.trials) > 1 and agreeing else ""

    @property
    def warned(self) -> bool:
        return any(result.warnings for result in self.results)


@dataclass(frozen=True)
class Matrix:
    precisions: list[str]
    rows: dict[str, dict[str, dict[str, Cell]]]  # by recipe, then variant, then precision

    def cells(self, recipe: str) -> list[Cell]:
        return [cell for row in self.rows[recipe].values() for cell in row.values()]


def matrix_of(results: Results) -> Matrix:
    rows: dict[str, dict[str, dict[str, Cell]]] = {}
    for trial in results.sweep.trials:
        row = rows.setdefault(trial.recipe, {}).setdefault(variant(trial), {})
        cell = row.setdefault(trial.spec.precision, Cell())
        cell.trials.append(trial)
        if result := results.by_id.get(trial.id):
            cell.results.append(result)
    used = {trial.spec.precision for trial in results.sweep.trials}
    return Matrix([mode for mode in MODES if mode in used], rows)
