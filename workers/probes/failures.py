"""Turns a step that failed into a located fault, or finds that precision was not to blame."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

from ..diagnosis import exceptions
from ..diagnosis.localise import loud_fault
from ..diagnosis.moment import Moment, StateKeeper
from ..diagnosis.precision_check import Floors, compare_with_fp32
from ..diagnosis.replay import Replayer
from ..runtime.subject import Subject
from ..runtime.tensors import is_finite
from ..schema.records import Fault, GradientCheck
from ..schema.wrap_rules import reduced_in

_SKIPS_LOOKED_INTO = 3


@dataclass(frozen=True)
class Diagnosis:
    """What a look at a failed step found. Empty where it found nothing against the set-up."""

    fault: Fault | None = None  # one that ends the run
    fp32_same_step: bool | None = None  # whether the step is sound when replayed in fp32
    skip_fault: Fault | None = None  # why a step was skipped that no loss scale would have saved
    working_loss_scale: float | None = None  # where every step was skipped, the highest that would do
    check: GradientCheck | None = None  # of the step at that scale


class Failures:
    def __init__(self, subject: Subject, states: StateKeeper, replayer: Replayer) -> None:
        self.skips_looked_into = 0
        self._subject, self._states, self._replayer = subject, states, replayer
        self._reduced = subject.spec.precision != "fp32"

    def nonfinite(self, step: int, batch: Any, phase: str, loss_scale: float | None = None) -> Diagnosis:
        """Every rank must call this. With `loss_scale`, no fault means that the step is sound at it."""
        moment, found = self._states.moment(step, batch), Diagnosis()
        if moment is not None:
            try:
                with self._replayer.pager.paging():
                    found = self._locate(replace(moment, loss_scale=loss_scale or moment.loss_scale))
            except Exception as error:
                if not exceptions.lacks_room(error):
                    raise
                # A step that was only skipped is no fault until a replay shows it.
                found = Diagnosis(None if loss_scale else _untraced(step))
            if found.fault is None and loss_scale is None:
                found = Diagnosis(self._not_repeated(step, phase))
        return self._subject.ranks.from_first(found)

    def skipped(self, step: int, batch: Any, last: bool, floors: Floors) -> Diagnosis:
        """Skipping is the scaler's job. It is a fault where even the lowest scale would not have helped."""
        subject = self._subject
        scale, lowest = subject.scaler.scale, subject.spec.train.min_loss_scale
        if scale / 2 < lowest:
            found = self.nonfinite(step, batch, "backward")
            return replace(found, fault=_noting(found.fault, f"The loss scale collapsed to {scale:.2g}."))
        hopeless = not subject.updates and (last or scale <= 1)
        if not (subject.updates or hopeless) or self.skips_looked_into >= _SKIPS_LOOKED_INTO:
            return Diagnosis()
        self.skips_looked_into += 1
        found = self.nonfinite(step, batch, "backward", loss_scale=lowest)
        fault = _noting(found.fault, "No loss scale helps, so the scale collapses.")
        if last and hopeless and fault is None:
            moment = self._states.moment(step, batch)
            with self._replayer.pager.paging():
                return self._never_settled(moment, floors) if moment else Diagnosis()
        return replace(found, fault=fault if hopeless else None, skip_fault=fault)

    def _never_settled(self, moment: Moment, floors: Floors) -> Diagnosis:
        """The run ended while the scale was still falling. Looks at the step as the scaler would find it."""
        policy = self._replayer.policy
        halvings = range(1, int(math.log2(moment.loss_scale / self._subject.spec.train.min_loss_scale)) + 1)
        lower = [replace(moment, loss_scale=moment.loss_scale / 2**count) for count in halvings]
        first = bisect_left(lower, True, key=lambda scaled: self._replayer.run(scaled, policy).sound)
        if first == len(lower):
            return Diagnosis()
        comparison = compare_with_fp32(self._replayer, lower[first], policy, floors)
        return Diagnosis(working_loss_scale=lower[first].loss_scale, check=comparison.check)

    def _locate(self, moment: Moment) -> Diagnosis:
        damaged = next((name for name, weights in moment.weights.items() if not is_finite(weights)), None)
        if damaged and self._subject.updates:
            message = f"The update before left {damaged} non-finite."
            return Diagnosis(Fault("nonfinite", "", "step", "optimizer", moment.step - 1, "", message))
        finding = loud_fault(self._replayer, moment, self._replayer.policy)
        if finding is None:
            return Diagnosis()
        if finding.fault.kind == "out_of_memory":
            raise MemoryError(finding.fault.message)
        return Diagnosis(
            finding.fault, self._reduced and self._replayer.run(moment, self._replayer.fp32).sound
        )

    def _not_repeated(self, step: int, phase: str) -> Fault:
        subject = self._subject
        if phase == "backward" and subject.ranks.size > 1 and reduced_in(subject.spec) == "float16":
            message = "Each rank's gradients are finite, but they overflowed when summed over ranks in fp16."
            return Fault("overflow", "", "reduce", phase, step, "", message)
        message = "The step went non-finite, but not when it was replayed on an unwrapped model."
        return Fault("nonfinite", "", "", phase, step, "", message)

    def raised(self, error: Exception, step: int, batch: Any) -> Diagnosis:
        """No fault where the recipe or the machinery is to blame, and not the set-up. Needs no other rank."""
        subject, kind = self._subject, exceptions.kind_of(error)
        site, message = exceptions.raised_at(error, subject.names, subject.phase), exceptions.summary(error)
        plain = Fault(kind or "unsupported_op", site.module, "", site.phase, step, site.source, message)
        if kind == "out_of_memory":
            return Diagnosis(plain)
        if exceptions.lost_a_rank(error) or not (self._reduced or subject.spec.is_wrapped):
            return Diagnosis()
        if subject.phase == "optimizer":
            return Diagnosis(plain if self._reduced and kind else None)
        moment = self._states.moment_alone(step, batch)
        with self._replayer.pager.paging():
            return self._raised_in_a_pass(moment, error, kind, plain)

    def _raised_in_a_pass(
        self, moment: Moment, error: Exception, kind: str | None, plain: Fault
    ) -> Diagnosis:
        if self._replayer.run(moment, self._replayer.fp32).error is not None:
            return Diagnosis()
        finding = (
            loud_fault(self._replayer, moment, self._replayer.policy, raises=True) if self._reduced else None
        )
        if finding and finding.raised:
            return Diagnosis(finding.fault, fp32_same_step=True)
        return Diagnosis(self._raised_in_the_run_alone(error, kind, plain), fp32_same_step=True)

    def _raised_in_the_run_alone(self, error: Exception, kind: str | None, plain: Fault) -> Fault | None:
        subject = self._subject
        about_precision = self._reduced and kind in ("dtype_mismatch", "unsupported_op", "overflow")
        if about_precision and not subject.model.training:
            return replace(plain, message=f"In validation: {plain.message}")
        if kind == "recompute_mismatch":
            mismatch = subject.recomputation.mismatch
            return replace(plain, module=subject.names[mismatch[0]]) if mismatch else plain
        # What neither replay repeats may be chance, like a lost file. Only torch's complaint is the wrap's.
        by_torch = isinstance(error, RuntimeError | AssertionError) and exceptions.raised_by_torch(error)
        if subject.spec.is_wrapped and by_torch:
            kind = "recompute_mismatch" if subject.spec.wrap.shard == "none" else "shard_mismatch"
            return replace(plain, kind=kind, message=f"The step runs unwrapped, but not so. {plain.message}")
        return None


def _noting(fault: Fault | None, note: str) -> Fault | None:
    return fault and replace(fault, message=f"{fault.message} {note}")


def _untraced(step: int) -> Fault:
    return Fault(
        "nonfinite", step=step, message="The step went non-finite, and there was no room to replay it."
    )
