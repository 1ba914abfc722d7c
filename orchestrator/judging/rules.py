"""The rules of a verdict, as the table at the end. docs/verdicts.md states them in the same order."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ..workers.schema import thresholds
from ..workers.schema.gradient_rule import first_wrong
from ..workers.schema.records import FINITE, LOSS, VALIDATION, Fault
from ..workers.schema.vocabulary import Ended, Kind, Mistake, Phase, Status, Verdict
from . import curves, products, stalls
from .case import WRAP_FAULTS, Case, Judgement, moved, unsound
from .curves import Gap

STABLE, DEGRADED, BROKEN, INCONCLUSIVE, SKIPPED, ERROR = Verdict
_ALWAYS_RAISE = (Kind.DTYPE_MISMATCH, Kind.UNSUPPORTED_OP)  # whatever the values are
_NOT_PRECISION = "so precision is not the cause."

Decide = Callable[[Case], Judgement | None]


class Rule(NamedTuple):
    check: str  # that has failed, if it finds a fault
    decide: Decide


def _not_run(case: Case) -> Judgement | None:
    status = case.measured.status
    return (
        Judgement(Verdict(status), case.measured.reason) if status in (Status.SKIPPED, Status.ERROR) else None
    )


def _fails_by_its_wrap(case: Case) -> Judgement | None:
    fault = case.measured.fault
    if fault and fault.kind == Kind.OUT_OF_MEMORY:
        return Judgement(BROKEN, f"Out of memory at step {fault.step:,}.", fault)
    if fault and fault.kind in WRAP_FAULTS:
        return Judgement(BROKEN, f"Fails at step {fault.step:,} only when wrapped.", fault)
    return None


def _is_itself_unsound(case: Case) -> Judgement | None:
    measured = case.measured
    if not case.is_reference or _wrong_wrap(case):
        return None
    if trouble := unsound(measured):
        last = len(measured.losses) - 1
        fault = measured.fault or Fault(
            Kind.DIVERGED, phase=Phase.OPTIMIZER, step=last, message=f"{trouble}."
        )
        return Judgement(
            INCONCLUSIVE, f"{trouble}, {_NOT_PRECISION}", fault, check=FINITE if measured.fault else ""
        )
    if not moved(measured):
        message = "No update moved a weight. Is the learning rate or every gradient zero?"
        fault = Fault(Kind.STALLED, phase=Phase.OPTIMIZER, message=message)
        return Judgement(INCONCLUSIVE, "fp32 itself never moves its weights.", fault, check="updates")
    return None


def _inherits(case: Case) -> Judgement | None:
    """A quantised trial runs all that its twin runs, and so has its faults."""
    theirs = case.of_twin
    if not (theirs and theirs.fault and case.mode.quantised) or theirs.fault.kind == Kind.OUT_OF_MEMORY:
        return None
    reason = (
        f"Its {case.base} twin is {theirs.verdict} already, so quantising is not the cause: {theirs.reason}"
    )
    return Judgement(theirs.verdict, reason, theirs.fault, check=theirs.check)


def _fails(case: Case) -> Judgement | None:
    measured, fault, trouble = case.measured, case.measured.fault, case.twins_trouble
    if fault is None or case.is_reference:
        return None
    # Before any update, and where an op refuses a dtype, the twin's later fate says nothing.
    own_fault = fault.kind in _ALWAYS_RAISE or (measured.fp32_same_step and not any(measured.applied))
    if trouble and not own_fault:
        return Judgement(INCONCLUSIVE, f"{trouble}, {_NOT_PRECISION}", fault)
    if not case.finished_twin and measured.fp32_same_step is False:
        return Judgement(INCONCLUSIVE, f"Step {fault.step:,} fails in fp32 too, {_NOT_PRECISION}", fault)
    beside = ""
    if case.finished_twin and not trouble:
        beside = f", where its {case.base} twin trains"
    elif case.finished_twin or measured.fp32_same_step:
        beside = ", which fp32 gets through"
    return Judgement(BROKEN, f"Fails at step {fault.step:,}{beside}.", fault)


def _quantises_nothing(case: Case) -> Judgement | None:
    measured = case.measured
    if not measured.quantised or products.worst_by_layer(measured) or products.were_spared(measured):
        return None
    reasons = "; ".join(products.left_out_by_reason(measured)) or "it has none"
    return Judgement(
        SKIPPED, f"No linear layer can take {case.spec.precision}, so it ran as its twin: {reasons}."
    )


def _has_an_unsound_twin(case: Case) -> Judgement | None:
    trouble = case.twins_trouble
    if case.twin and case.twin.losses and not moved(case.twin):
        trouble = trouble or f"{case.base} itself never moves"
    if not trouble:
        return None
    wrong = _wrong_wrap(case)
    return replace(wrong, check="wrap") if wrong else Judgement(INCONCLUSIVE, f"{trouble}, {_NOT_PRECISION}")


def _wrong_product(case: Case) -> Judgement | None:
    wrong = products.wrong(case.spec.precision, case.measured)
    if not wrong:
        return None
    first, layers = wrong[0], len({check.module for check in wrong})
    reason = (
        f"The {products.in_words(first)} of {first.module} is off by {first.error:.0%} at step {first.step}."
    )
    if layers > 1:
        reason += f" In all, {layers} layers are above the limit."
    return Judgement(DEGRADED, reason, products.fault_of(case.spec.precision, first))


def _skips_every_step(case: Case) -> Judgement | None:
    measured, watched = case.measured, case.measured.watched
    if case.is_reference or (watched.skipped < watched.steps if watched else any(measured.applied)):
        return None
    if measured.skip_fault:
        return Judgement(BROKEN, "Every step was skipped.", measured.skip_fault)
    if wrong := _wrong_gradients(case):
        return replace(
            wrong, verdict=BROKEN, reason=f"Every step was skipped. {wrong.reason}", check="gradients"
        )
    if watched:
        return _is_not_seen_through(case) or Judgement(
            INCONCLUSIVE, f"No update was seen in {_steps(watched.steps)}."
        )
    return Judgement(
        INCONCLUSIVE,
        f"The loss scale was still settling after {_steps(len(measured.losses))}, so no weight moved. "
        "Run more steps, or lower train.loss_scale.",
    )


def _loses_updates(case: Case) -> Judgement | None:
    measured, gap = case.measured, case.gap
    own, theirs = stalls.least_lost(measured), stalls.least_lost(case.finished_twin)
    if own is None or case.is_reference or (measured.watched and case.mode.weights == "float32"):
        return None
    wrong = _wrong_gradients(case)  # which is then the cause, and the stall its effect
    fault = wrong.fault if wrong else stalls.of_update(own)
    if not moved(measured):
        return Judgement(BROKEN, "No update moved a weight.", fault)
    baseline = theirs.lost if theirs else 0.0
    share = (own.lost - baseline) / (1 - baseline) if baseline < 1 else 0.0
    if share < thresholds.MOSTLY_LOST_SHARE:
        return None
    kept_up = (
        gap is not None
        and gap.progress > thresholds.CLEAR_PROGRESS * gap.floor
        and gap.value < gap.progress * thresholds.KEPT_UP_SHARE
    )
    if share >= thresholds.STALLED_SHARE and not kept_up:
        return Judgement(BROKEN, f"Stuck: {own.lost:.0%} of its updates are lost to rounding.", fault)
    return Judgement(DEGRADED, f"{own.lost:.0%} of its updates are lost to rounding.", fault)


def _wrong_wrap(case: Case) -> Judgement | None:
    fault = next(filter(None, (check.wrap_fault for check in case.measured.gradient_checks)), None)
    reason = "The wrapped model does not compute what the plain one does."
    return Judgement(DEGRADED, reason, fault) if fault else None


def _wrong_gradients(case: Case) -> Judgement | None:
    measured, limits = case.measured, case.mode.format
    if measured.skip_fault:
        return Judgement(
            DEGRADED, "It skips steps that no loss scale would save.", measured.skip_fault, check=FINITE
        )
    check = first_wrong(measured.gradient_checks, limits)
    if check is None:
        return None
    reason = f"Its gradients differ from fp32's by {check.error:.0%} at step {check.step}."
    if check.flushed_module is not None and (check.error or 0) <= limits.gradient_tolerance:
        reason = f"At step {check.step} it loses gradients that fp32 has."
    return Judgement(DEGRADED, reason, check.precision_fault or Fault(Kind.DRIFT, step=check.step))


def _leaks(case: Case) -> Judgement | None:
    failed = next((c for c in case.measured.checks if c.fault and c.fault.kind in list(Mistake)), None)
    reason = "Its model sees what it must not, which in fp32 it does not."
    return Judgement(DEGRADED, reason, failed.fault, check=failed.name) if failed else None


def _fails_another_check(case: Case) -> Judgement | None:
    failed = next((check for check in case.measured.checks if check.fault), None)
    if failed is None:
        return None
    return Judgement(DEGRADED, f"It fails the check {failed.name}.", failed.fault, check=failed.name)


def _worse_if_diverging(decide: Decide) -> Decide:
    def escalated(case: Case) -> Judgement | None:
        found = decide(case)
        if found and found.verdict == DEGRADED and case.gap and (how := curves.divergence(case.measured)):
            return replace(found, verdict=BROKEN, reason=f"{found.reason} It diverges: {how}.")
        return found

    return escalated


def _is_not_seen_through(case: Case) -> Judgement | None:
    watched = case.measured.watched
    if watched is None:
        return None
    after = f"after {_steps(watched.steps)}"
    skipped_at_the_end = (
        watched.steps - 1 - (watched.steps if watched.last_applied is None else watched.last_applied)
    )
    if watched.how == Ended.RAISED:
        return Judgement(INCONCLUSIVE, f"It ended {after} with {watched.error.rstrip('.')}.")
    if watched.how == Ended.LOST:
        return Judgement(INCONCLUSIVE, f"Its process is gone. It was last seen {after}, with no fault.")
    if watched.unseen:
        return Judgement(INCONCLUSIVE, watched.unseen)
    if skipped_at_the_end >= thresholds.SKIPS_IN_A_ROW:
        return Judgement(INCONCLUSIVE, f"It has made no update since step {watched.last_applied:,}.")
    if 0 < (updates := watched.steps - watched.skipped) < thresholds.FEWEST_UPDATES_SEEN:
        return Judgement(
            INCONCLUSIVE, f"Only {updates} of its updates could be seen, which is too few to tell."
        )
    return None


def _stands_alone(case: Case) -> Judgement | None:
    """An fp32 trial needs no twin, and a user's own run has none."""
    measured, watched = case.measured, case.measured.watched
    if case.is_reference:
        return Judgement(STABLE, f"Trained in fp32 for {_steps(len(measured.losses))}.")
    if watched is None:
        return None
    if how := curves.divergence(measured, contested=watched.optimizers > 1 and not watched.shared_loss):
        return Judgement(INCONCLUSIVE, f"No step failed, but {how}. There is no fp32 twin to compare with.")
    skipped = f", {watched.skipped:,} of them skipped by the loss scaler" if watched.skipped else ""
    so_far = "" if watched.ended else " so far"
    return Judgement(STABLE, f"No fault in {_steps(watched.steps)}{so_far}{skipped}. It has no fp32 twin.")


def _ends_above_its_twin(case: Case) -> Judgement | None:
    measured, twin, gap, base = case.measured, case.finished_twin, case.gap, case.base
    if twin is None or gap is None:
        return Judgement(INCONCLUSIVE, f"No fault was found, but no {base} twin finished to compare it with.")
    diverged = curves.divergence(measured)
    if undecided := _undecided(case, gap, "loss"):
        return undecided
    if gap.lasting <= gap.tolerance:
        return Judgement(INCONCLUSIVE, f"Here {diverged}, but {base} does no better.") if diverged else None
    parted = curves.parting_step(measured, twin, gap.tolerance)
    above = (
        f"Its loss parts from its twin's at step {parted:,}, and ends {gap.value:.3g} above it, "
        f"where {base} runs differ by {gap.noise:.2g}."
    )
    if diverged:
        fault = Fault(Kind.DIVERGED, phase=Phase.OPTIMIZER, step=parted, message=f"{diverged.capitalize()}.")
        return Judgement(BROKEN, above, fault)
    if not case.exact_twin:
        return Judgement(INCONCLUSIVE, f"{above} The twin took smaller micro-batches, which may be why.")
    return Judgement(DEGRADED, above, _likeliest_cause(case, parted))


def _has_stuck_state(case: Case) -> Judgement | None:
    assert case.twin
    fault = stalls.of_untrained_tensors(case.spec, case.measured, case.twin, thresholds.MOVED_SHARE)
    reason = "Its training loss tracks its twin's, but its other state does not."
    return Judgement(DEGRADED, reason, fault) if fault else None


def _validates_worse(case: Case) -> Judgement | None:
    measured, twin = case.measured, case.twin
    assert twin
    gap = curves.held_out_gap(measured, twin, case.replicas)
    # Noise runs stored by an earlier release have no held-out loss, and then there is nothing to go by.
    if gap is None or (case.replicas and gap.noise is None):
        return None
    if undecided := _undecided(case, gap, "held-out loss"):
        return undecided
    if gap.lasting <= gap.tolerance:
        return None
    own, theirs = measured.validation["loss"], twin.validation["loss"]
    pairs = zip(own.steps, own.values, theirs.values, strict=False)
    step = next((step for step, one, other in pairs if not one - other <= gap.tolerance), own.steps[-1])
    reason = (
        f"Its held-out loss ends {gap.value:.3g} above its twin's, "
        f"where {case.base} runs differ by {gap.noise:.2g}."
    )
    message = (
        f"The training loss tracks the twin's, but the held-out loss parts from it after {_steps(step)}."
    )
    cause = stalls.of_untrained_tensors(case.spec, measured, twin, thresholds.SLOWED_SHARE)
    return Judgement(DEGRADED, reason, cause or Fault(Kind.DRIFT, op=VALIDATION, step=step, message=message))


def _tracks_its_twin(case: Case) -> Judgement:
    measured, gap = case.measured, case.gap
    assert case.twin and gap
    steps = min(len(measured.losses), len(case.twin.losses))
    reason = f"Tracked its {case.base} twin for {_steps(steps)}"
    if skipped := measured.applied[:steps].count(False):
        reason += f", {skipped} of them skipped by the loss scaler"
    if gap.value > gap.tolerance:
        reason += (
            f", but for a lag of {gap.lag:.2g} that fades: its first updates are kept, but are too small to "
            "show in 16 bits"
        )
    if case.mode.quantised and (count := len(products.worst_by_layer(measured))):
        reason += (
            f", with {count} of {count + len(products.left_out(measured))} linear layers quantised. "
            "A gap of a percent in a long run is beyond what a short trial can show"
        )
    elif case.mode.quantised:
        reason += f". No layer was quantised, so this says nothing of {case.spec.precision}"
    return Judgement(STABLE, f"{reason}.")


def _undecided(case: Case, gap: Gap, what: str) -> Judgement | None:
    """Where a gap cannot be judged by the noise runs that there are."""
    replicas, base = case.replicas, case.base
    if gap.lasting <= gap.floor:
        return None
    close_call = gap.floor < gap.tolerance < gap.lasting <= thresholds.BEYOND_DOUBT * gap.tolerance
    wanted = thresholds.FEWEST_REPLICAS
    if close_call and len(replicas) >= wanted:
        wanted = thresholds.MOST_REPLICAS
    if len(replicas) < wanted or gap.noise is None:
        reason = f"Its {what} is above its twin's, and the noise between {base} runs has not been measured."
        return Judgement(INCONCLUSIVE, reason, needs_replicas=wanted if len(replicas) < wanted else 0)
    if trouble := next(filter(None, (unsound(run, base) for run in replicas)), None):
        return Judgement(INCONCLUSIVE, f"With another batch order {trouble}.")
    return None


def _likeliest_cause(case: Case, parted: int) -> Fault:
    measured, twin = case.measured, case.twin
    assert twin
    if suspects := products.standing_out(measured):
        return products.fault_of(case.spec.precision, suspects[0])
    if case.mode.quantised:
        shared = "No layer stands out: this is the noise that all of them share."
        return Fault(Kind.DRIFT, op=products.EVERY_PRODUCT, step=parted, message=shared)
    traced = (check.precision_fault for check in measured.gradient_checks if not check.diffuse)
    unknown = "No cause was measured: rounding errors add up over the steps, and no single op stands out."
    return (
        stalls.of_whole_run(measured, twin, parted)
        or next(filter(None, traced), None)
        or stalls.of_a_part(measured, twin, parted)
        or Fault(Kind.DRIFT, step=parted, message=unknown)
    )


def _steps(count: int) -> str:
    return "1 step" if count == 1 else f"{count:,} steps"


RULES = [
    Rule("", _not_run),
    Rule(FINITE, _fails_by_its_wrap),
    Rule(LOSS, _is_itself_unsound),
    Rule("", _inherits),
    Rule(FINITE, _fails),
    Rule("", _quantises_nothing),
    Rule(LOSS, _has_an_unsound_twin),
    Rule("products", _worse_if_diverging(_wrong_product)),
    Rule(FINITE, _skips_every_step),
    Rule("updates", _worse_if_diverging(_loses_updates)),
    Rule("wrap", _wrong_wrap),
    Rule("", _leaks),
    Rule("gradients", _worse_if_diverging(_wrong_gradients)),
    Rule("", _fails_another_check),
    Rule(LOSS, _is_not_seen_through),
    Rule(LOSS, _stands_alone),
    Rule(LOSS, _ends_above_its_twin),
    Rule("buffers", _has_stuck_state),
    Rule(LOSS, _validates_worse),
    Rule(LOSS, _tracks_its_twin),
]
