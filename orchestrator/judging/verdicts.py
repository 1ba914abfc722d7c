"""The verdict on one trial, and the checks that it rests on."""

from collections.abc import Sequence
from dataclasses import replace

from ..workers.schema.records import FINITE, LOSS, Check, Measurements
from ..workers.schema.spec import Spec
from ..workers.schema.vocabulary import State, Verdict
from . import curves
from .case import Case, Judgement
from .rules import RULES

VERDICTS = tuple(Verdict)
FAILURES = (Verdict.DEGRADED, Verdict.BROKEN)


def judge(
    spec: Spec,
    measured: Measurements,
    twin: Measurements | None = None,
    replicas: Sequence[Measurements] = (),
    exact_twin: bool = True,
    of_twin: Judgement | None = None,
) -> Judgement:
    """The first rule that applies decides. `Case` says what the arguments are."""
    case = Case(spec, measured, twin, replicas, exact_twin, of_twin)
    check, judgement = next((rule.check, found) for rule in RULES if (found := rule.decide(case)))
    judgement = replace(judgement, check=judgement.check or check, gap=case.gap)
    if twin and case.gap and judgement.verdict in FAILURES and case.gap.lasting > case.gap.tolerance:
        return replace(judgement, parted_at=curves.parting_step(case.measured, twin, case.gap.tolerance))
    return judgement


def checks_of(spec: Spec, measured: Measurements, judgement: Judgement) -> list[Check]:
    """What the workers saw, with what follows from the twin and the verdict."""
    checks = {check.name: check for check in measured.checks or _of_a_first_release(measured)}
    if not checks:
        return [Check(name, State.SKIPPED, judgement.reason) for name in (FINITE, LOSS)]
    checks[LOSS] = _loss_check(spec, measured, judgement)
    if judgement.fault and judgement.check:
        checks[judgement.check] = Check(judgement.check, State.FAILED)
    return list(checks.values())


def _loss_check(spec: Spec, measured: Measurements, judgement: Judgement) -> Check:
    needs_no_twin = (spec.is_reference or measured.watched) and not measured.fault
    if judgement.check == LOSS and judgement.verdict == Verdict.INCONCLUSIVE and not judgement.fault:
        return Check(LOSS, State.SKIPPED, judgement.reason)
    if judgement.gap or (needs_no_twin and measured.losses):
        return Check(LOSS, State.FAILED if judgement.parted_at is not None else State.PASSED)
    return Check(LOSS, State.SKIPPED, measured.check(LOSS).reason if measured.fault else judgement.reason)


def _of_a_first_release(measured: Measurements) -> list[Check]:
    """Release 0.1 stored no checks. Those that it made show in its measurements."""
    compared = measured.gradient_checks
    seen = {
        FINITE: bool(measured.losses or measured.fault),
        "ranges": bool(measured.layers),
        "gradients": any(check.error is not None for check in compared),
        "wrap": any(check.wrap_error is not None for check in compared),
        "updates": bool(measured.update_checks),
    }
    return [Check(name, State.PASSED) for name, was_made in seen.items() if was_made]
