"""One trial, judged."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..definitions import Fix, Trial
from ..workers.schema.records import NO_TURN, SCRIPT_LOSSES, Check, Finding, Measurements, Outlook
from ..workers.schema.vocabulary import Ended, Mistake, Severity, State, Verdict
from . import metrics
from .case import Judgement
from .verdicts import FAILURES, checks_of

_WORST_FIRST = (
    Verdict.ERROR,
    Verdict.BROKEN,
    Verdict.DEGRADED,
    Verdict.INCONCLUSIVE,
    Verdict.SKIPPED,
    Verdict.STABLE,
)


@dataclass(frozen=True)
class Result:
    trial: Trial
    measured: Measurements
    judgement: Judgement
    metrics: metrics.Metrics
    warnings: list[str]
    fix: Fix | None = None  # with no overrides where nothing helped
    outlook: Outlook | None = None
    findings: list[Finding] = field(default_factory=list)  # faults first; an accepted kind is a note

    @cached_property
    def checks(self) -> list[Check]:
        return checks_of(self.trial.spec, self.measured, self.judgement)

    @property
    def unseen(self) -> list[Check]:
        """The skipped checks that the verdict does not account for, as a fault at step 0 does."""
        if self.verdict in (Verdict.SKIPPED, Verdict.ERROR):
            return []
        evident = (self.judgement.reason, NO_TURN if self.judgement.fault else "")
        return [
            check for check in self.checks if check.state == State.SKIPPED and check.reason not in evident
        ]

    @property
    def doubts(self) -> list[Check]:
        """What keeps a stable trial from being recommended. A check for findings does not."""
        departure = [self.measured.check(SCRIPT_LOSSES)] if self.departs_from_its_script else []
        return [check for check in self.unseen if check.name not in list(Mistake)] + departure

    @property
    def departs_from_its_script(self) -> bool:
        """A trial does not repeat every mistake, so a finding may account for that."""
        return self.measured.check(SCRIPT_LOSSES).state == State.FAILED and not self.has_a_faulty_finding

    @property
    def has_a_faulty_finding(self) -> bool:
        return any(finding.severity == Severity.FAULT for finding in self.findings)

    @property
    def ended(self) -> Ended | None:
        return self.measured.watched.how if self.measured.watched else None

    @property
    def verdict(self) -> str:
        return self.judgement.verdict

    @property
    def holds(self) -> bool:
        """Whether it is stable by every check, and expected to stay so."""
        return self.verdict == Verdict.STABLE and self.outlook is None and not self.doubts

    @property
    def needs_fix(self) -> bool:
        return self.verdict in FAILURES or (self.verdict == Verdict.STABLE and self.outlook is not None)

    @property
    def other_warnings(self) -> list[str]:
        """Those that the outlook does not say."""
        return [text for text in self.warnings if not self.outlook or text != self.outlook.message]

    @property
    def emulated(self) -> bool:
        return self.trial.spec.device == "cpu" and not self.trial.watched


def set_up_of(trial: Trial, leaving_out: str = "") -> tuple[Any, ...]:
    """Equal for trials that differ only in their seed."""
    settings = {key: value for key, value in trial.settings.items() if key != leaving_out}
    spec = trial.spec
    return trial.recipe, spec.precision, trial.wrap, spec.world_size, json.dumps(settings, sort_keys=True)


def worst(results: list[Result]) -> Result:
    return min(
        results, key=lambda result: (_WORST_FIRST.index(result.verdict), result.outlook is None, result.holds)
    )
