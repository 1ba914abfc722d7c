"""What is wrong in fp32 too. It leaves the verdicts alone."""

from collections.abc import Collection
from dataclasses import replace

from ..definitions import Trial
from ..store import Store
from ..workers.schema.records import SCRIPT_LOSSES, Check, Finding, Measurements
from ..workers.schema.vocabulary import SEEN_BY_REPLAY, Severity, State
from .result import Result


def measurements_of(store: Store, trial: Trial) -> Measurements | None:
    """With the leaks that another seed looked for."""
    own, other = store.measurements(trial.id), store.measurements(trial.leaks_from)
    if own is None or other is None or not (own.checks and other.checks):
        return own
    checks = [check for check in own.checks if check.name not in SEEN_BY_REPLAY]
    found = [finding for finding in own.findings if finding.kind not in SEEN_BY_REPLAY]
    checks += [check for check in other.checks if check.name in SEEN_BY_REPLAY]
    found += [finding for finding in other.findings if finding.kind in SEEN_BY_REPLAY]
    return replace(own, checks=checks, findings=found)


def with_findings(results: list[Result], accepted: Collection[str]) -> list[Result]:
    def of(result: Result) -> list[Finding]:
        return sorted((each.given(accepted) for each in result.measured.findings), key=_is_a_note)

    found = [
        replace(result, findings=of(result)) if result.measured.findings else result for result in results
    ]
    departing = {r.trial.id for r in found if r.measured.script_run and r.departs_from_its_script}
    return [_in_doubt(result) if result.trial.twin in departing else result for result in found]


def _in_doubt(result: Result) -> Result:
    check = Check(SCRIPT_LOSSES, State.SKIPPED, "Its fp32 twin does not give the script's own losses.")
    return replace(result, measured=replace(result.measured, checks=[*result.measured.checks, check]))


def once_for_each_recipe(results: list[Result]) -> list[tuple[Result, Finding]]:
    first: dict[tuple[str, ...], tuple[Result, Finding]] = {}
    for result in sorted(results, key=lambda result: not result.trial.spec.is_reference):
        for finding in result.findings:
            key = result.trial.recipe, finding.kind, finding.module, finding.severity
            first.setdefault(key, (result, finding))
    return sorted(first.values(), key=lambda pair: _is_a_note(pair[1]))


def _is_a_note(finding: Finding) -> bool:
    return finding.severity == Severity.NOTE
