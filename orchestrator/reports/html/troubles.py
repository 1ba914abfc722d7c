"""What broke, and what is expected to: trials that went wrong alike share a row."""

from collections import defaultdict
from dataclasses import dataclass

from ...judging.results import Result, Results
from ..matrix import Cell
from ..wording import overrides_of, place, skipped_checks

_TROUBLE = ("error", "broken", "degraded", "inconclusive")


@dataclass(frozen=True)
class Trouble:
    """Trials of one recipe that went wrong in the same way."""

    what: str
    results: list[Result]

    @property
    def example(self) -> Result:
        """One with a fix, if any has."""
        return max(self.results, key=lambda r: (bool(r.fix and r.fix.overrides), r.fix is not None))

    @property
    def by_fix(self) -> list["Trouble"]:
        """Those that have the same fix, or none."""
        groups: dict[object, list[Result]] = defaultdict(list)
        for result in sorted(self.results, key=lambda result: result.fix is None):
            fix = result.fix
            groups[fix and (tuple(fix.overrides) or fix.summary, fix.verified)].append(result)
        return [Trouble(self.what, alike) for alike in groups.values()]

    @property
    def where(self) -> str:
        """Their precisions, and whatever else all of them have in common."""
        precisions = dict.fromkeys(result.trial.spec.precision for result in self.results)
        first, *others = (overrides_of(result.trial)[1:] for result in self.results)
        shared = [word for word in first if word != "wrap=none" and all(word in other for other in others)]
        return " ".join([", ".join(precisions), *shared])


def is_troubled(cell: Cell) -> bool:
    found = (each.outlook or each.findings or each.measured.spikes or each.unseen for each in cell.results)
    return cell.warned or cell.verdict in _TROUBLE or any(found)


def troubles_of(results: Results) -> list[Trouble]:
    groups: dict[tuple[str, str, str], list[Result]] = defaultdict(list)
    for result in results.finished:
        if result.verdict in _TROUBLE:
            fault = result.judgement.fault
            what = place(fault) if fault else result.judgement.reason
            groups[result.verdict, result.trial.recipe, what].append(result)
    worst_first = sorted(groups, key=lambda key: (_TROUBLE.index(key[0]), -len(groups[key])))
    return [Trouble(key[2], groups[key]) for key in worst_first]


def outlooks_of(results: Results) -> list[Trouble]:
    groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results.finished:
        if result.outlook:
            groups[result.trial.recipe, place(result.outlook)].append(result)
    return [Trouble(what, alike) for (_, what), alike in groups.items()]


def skipped_of(results: Results) -> list[Trouble]:
    groups: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results.finished:
        for line in skipped_checks(result.unseen):
            groups[result.trial.recipe, line].append(result)
    return [Trouble(what, alike) for (_, what), alike in groups.items()]
