"""Turns a step that failed into a located fault, or finds that precision was not to blame.

That a step failed is found at any size of model. Only where it did needs a replay.
"""

import math
from bisect import bisect_left
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from ..diagnosis import exceptions
from ..diagnosis.localise import loud_fault
from ..diagnosis.moment import Moment
from ..diagnosis.precision_check import compare_with_fp32
from ..diagnosis.reference import reference_for
from ..runtime.tensors import is_finite
from ..schema import thresholds
from ..schema.records import LOCATION, Check, Fault, GradientCheck
from ..schema.vocabulary import Kind, Phase, State
from ..schema.wrap_rules import reduced_in
from . import bad_data
from .probe import Diagnosis, Unseen

if TYPE_CHECKING:
    from .watch import Watch

_SKIPS_LOOKED_INTO, _FAILURES_LOOKED_INTO = 3, 8  # at first; a schedule may allow more as the run goes on
_EXPLODED = 100  # times the first loss


class Triage:
    def __init__(self, watch: "Watch") -> None:
        self.skips_looked_into = self.skipped_in_a_row = self._failures_looked_into = 0
        self._watch, self._subject, self._replays = watch, watch.subject, watch.replays
        self._reduced = watch.subject.spec.precision != "fp32"

    def nonfinite(self, own_loss: float) -> Diagnosis:
        """For a step whose loss or gradients are not finite. Every rank must call this."""
        watch, ranks = self._watch, self._subject.ranks
        if math.isfinite(watch.loss) and self._subject.scaler.enabled:
            return self._skipped()
        if self._failures_looked_into >= self._allowed(_FAILURES_LOOKED_INTO):
            return Diagnosis()
        self._failures_looked_into += 1
        if math.isfinite(watch.loss):
            return self._located(Phase.BACKWARD)
        guilty = [not math.isfinite(loss) for loss in ranks.gather(own_loss)]
        return self._located(Phase.FORWARD, asked=not any(guilty) or guilty.index(True) == ranks.rank)

    def _allowed(self, at_first: int) -> int:
        another = self._watch.schedule.steps_for_another_triage
        return at_first + (self._watch.step // another if another else 0)

    def _located(self, phase: Phase, asked: bool = True) -> Diagnosis:
        try:
            found = self._replayed(asked)
        except Unseen as reason:
            return self._unlocated(self._watch.step, phase, "The step went non-finite.", reason)
        return found if found.fault else Diagnosis(self._not_repeated(phase))

    def _unlocated(self, step: int, phase: Phase, what: str, reason: Unseen) -> Diagnosis:
        self._watch.measured.mark(Check(LOCATION, State.SKIPPED, str(reason)))
        message = f"{what} It could not be traced. {reason}"
        return Diagnosis(Fault(Kind.NONFINITE, phase=phase, step=step, message=message))

    def _skipped(self) -> Diagnosis:
        """Skipping is the scaler's job. It is a fault where even the lowest scale would not have helped."""
        watch, subject = self._watch, self._subject
        scale, lowest = subject.scaler.scale, subject.spec.train.min_loss_scale
        self.skipped_in_a_row += 1
        if scale / 2 < lowest:
            return _noting(self._located(Phase.BACKWARD), f"The loss scale collapsed to {scale:.2g}.")
        hopeless = not subject.updates and (watch.last or scale <= 1)
        is_first = watch.schedule.looks_at_first_skips and self.skipped_in_a_row == 1
        has_budget = self.skips_looked_into < self._allowed(_SKIPS_LOOKED_INTO)
        too_many = self.skipped_in_a_row % thresholds.SKIPS_IN_A_ROW == 0 and (subject.updates or scale <= 1)
        if not (too_many or (has_budget and (subject.updates or hopeless or is_first))):
            return Diagnosis()
        self.skips_looked_into += 1
        try:
            found = _noting(self._replayed(loss_scale=lowest), "No loss scale helps, so the scale collapses.")
        except Unseen as reason:
            first = watch.step + 1 - self.skipped_in_a_row
            what = "The loss scaler has skipped every step from this one on."
            return self._unlocated(first, Phase.BACKWARD, what, reason) if too_many else Diagnosis()
        watch.measured.skip_fault = watch.measured.skip_fault or found.fault
        if found.fault is None and watch.last and hopeless:
            self._look_at_a_working_scale()
        # A trial goes on, to show whether such steps are rare.
        return found if hopeless or subject.is_live else Diagnosis()

    def _look_at_a_working_scale(self) -> None:
        """The run ended while the scale was still falling. Looks at the step as the scaler would find it."""
        replayer, measured = self._replays.replayer, self._watch.measured

        def question(moment: Moment) -> tuple[float, GradientCheck] | None:
            halvings = int(math.log2(moment.loss_scale / self._subject.spec.train.min_loss_scale))
            lower = [replace(moment, loss_scale=moment.loss_scale / 2**n) for n in range(1, halvings + 1)]
            first = bisect_left(lower, True, key=lambda scaled: replayer.run(scaled, replayer.policy).sound)
            if first == len(lower):
                return None
            comparison = compare_with_fp32(replayer, lower[first], replayer.policy, self._watch.floors)
            return lower[first].loss_scale, comparison.check

        with suppress(Unseen):
            for measured.working_loss_scale, check in filter(None, self._replays.ask(question).values()):
                measured.gradient_checks.append(check)

    def _replayed(self, asked: bool = True, loss_scale: float | None = None) -> Diagnosis:
        """Of the ranks' answers, the first that names a line. No fault means that the replay is sound."""
        watch = self._watch
        self._replays.hold(watch.step, watch.batch, healthy=False, asked=asked)
        answers = self._replays.ask(lambda moment: self._locate(moment, loss_scale))
        rank = max(answers, key=lambda rank: _how_telling(answers[rank].fault))
        return replace(answers[rank], rank=rank)

    def _locate(self, moment: Moment, loss_scale: float | None) -> Diagnosis:
        replayer = self._replays.replayer
        damaged = next((name for name, weights in moment.weights.items() if not is_finite(weights)), None)
        if damaged and self._subject.updates:
            message = f"The update before left {damaged} non-finite."
            return Diagnosis(Fault(Kind.NONFINITE, "", "step", Phase.OPTIMIZER, moment.step - 1, "", message))
        moment = replace(self._as_far_as_it_runs(moment), loss_scale=loss_scale or moment.loss_scale)
        finding = loud_fault(replayer, moment, replayer.policy)
        if finding is None:
            return Diagnosis()
        if finding.fault.kind == Kind.OUT_OF_MEMORY:
            raise MemoryError(finding.fault.message)
        if self._reduced:
            reference, fp32 = reference_for(replayer, moment, replayer.policy)
            if fp32.sound or fp32.error is not None or reference.narrow:
                return Diagnosis(finding.fault, fp32.sound or None)

        def fails(batch: object) -> bool:
            replayed = replayer.run(replace(moment, batch=batch), replayer.fp32)
            return replayed.error is None and not replayed.sound

        pieces = self._subject.rerun.pieces(moment.batch, moment.step)
        earlier = self._watch.sound_batch
        return Diagnosis(
            bad_data.explained(finding.fault, pieces, earlier, fails, self._has_exploded()), False
        )

    def _as_far_as_it_runs(self, moment: Moment) -> Moment:
        """Where a loop's loss cannot be replayed, its model's forward pass may still show the fault."""
        replayer, without_loss = self._replays.replayer, self._subject.rerun.without_loss
        if without_loss is None:
            return moment
        reason = self._subject.why_not_replayed(moment.batch, True)
        if error := replayer.run(moment, replayer.policy).error:
            reason = f"Its replay raised {exceptions.summary(error)}"
        if reason:
            moment = self._replays.moment = replace(moment, batch=without_loss(moment.batch))
            replayed = replayer.run(moment, replayer.policy)
            if replayed.sound or replayed.error is not None:
                raise Unseen(reason)
        return moment

    def _has_exploded(self) -> bool:
        losses, last = self._watch.measured.losses, self._watch.history.last
        return last is not None and math.inf > abs(last.loss) > _EXPLODED * max(1.0, abs(losses[0]))

    def _not_repeated(self, phase: Phase) -> Fault:
        subject, step = self._subject, self._watch.step
        if phase == Phase.BACKWARD and subject.ranks.size > 1 and reduced_in(subject.spec) == "float16":
            message = "Each rank's gradients are finite, but they overflowed when summed over ranks in fp16."
            return Fault(Kind.OVERFLOW, "", "reduce", phase, step, "", message)
        message = "The step went non-finite, but not when it was replayed on an unwrapped model."
        return Fault(Kind.NONFINITE, "", "", phase, step, "", message)

    def raised(self, error: Exception) -> Diagnosis:
        """No fault where the recipe or the machinery is to blame, and not the set-up. Needs no other rank."""
        subject, step, kind = self._subject, self._watch.step, exceptions.kind_of(error)
        site, message = exceptions.raised_at(error, subject.names, subject.phase), exceptions.summary(error)
        plain = Fault(kind or Kind.UNSUPPORTED_OP, site.module, "", site.phase, step, site.source, message)
        if kind == Kind.OUT_OF_MEMORY:
            return Diagnosis(plain)
        if exceptions.lost_a_rank(error) or not (self._reduced or subject.spec.is_wrapped):
            return Diagnosis()
        by_its_words = Diagnosis(plain if self._reduced and kind else None)
        if subject.phase == Phase.OPTIMIZER:
            return by_its_words
        try:
            self._replays.hold_alone(step, self._watch.batch)
            answer = self._replays.ask_alone(
                lambda moment: self._raised_in_a_pass(moment, error, kind, plain)
            )
        except Unseen as reason:
            answer = reason
        if isinstance(answer, list):
            return answer[0]
        self._watch.measured.mark(Check(LOCATION, State.SKIPPED, str(answer)))
        return by_its_words

    def _raised_in_a_pass(
        self, moment: Moment, error: Exception, kind: Kind | None, plain: Fault
    ) -> Diagnosis:
        replayer = self._replays.replayer
        if replayer.run(moment, replayer.fp32).error is not None:
            return Diagnosis()
        finding = loud_fault(replayer, moment, replayer.policy, raises=True) if self._reduced else None
        if finding and finding.raised:
            return Diagnosis(finding.fault, fp32_same_step=True)
        return Diagnosis(self._raised_in_the_run_alone(error, kind, plain), fp32_same_step=True)

    def _raised_in_the_run_alone(self, error: Exception, kind: Kind | None, plain: Fault) -> Fault | None:
        subject = self._subject
        about_precision = self._reduced and kind in (Kind.DTYPE_MISMATCH, Kind.UNSUPPORTED_OP, Kind.OVERFLOW)
        if about_precision and not subject.model.training:
            return replace(plain, message=f"In validation: {plain.message}")
        if kind == Kind.RECOMPUTE_MISMATCH:
            mismatch = subject.recomputation.mismatch
            return replace(plain, module=subject.names[mismatch[0]]) if mismatch else plain
        # What neither replay repeats may be chance, like a lost file. Only torch's complaint is the wrap's.
        by_torch = isinstance(error, RuntimeError | AssertionError) and exceptions.raised_by_torch(error)
        if subject.spec.is_wrapped and by_torch:
            kind = Kind.RECOMPUTE_MISMATCH if subject.spec.wrap.shard == "none" else Kind.SHARD_MISMATCH
            return replace(plain, kind=kind, message=f"The step runs unwrapped, but not so. {plain.message}")
        return None


def _how_telling(fault: Fault | None) -> tuple[bool, bool]:
    return fault is not None and bool(fault.source), fault is not None


def _noting(found: Diagnosis, note: str) -> Diagnosis:
    return replace(found, fault=found.fault and replace(found.fault, message=f"{found.fault.message} {note}"))
