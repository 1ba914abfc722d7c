"""Whether a step's gradients are those of the same step in fp32."""

from collections.abc import Sequence

from ..diagnosis import exceptions
from ..diagnosis.moment import Moment
from ..diagnosis.precision_check import compare_with_fp32
from ..schema.gradient_rule import first_wrong, gradients_are_wrong, needs_other_batches
from ..schema.modes import MODES
from ..schema.records import Fault, GradientCheck
from ..schema.vocabulary import Kind
from ..watch.probe import Diagnosis, Found, Probe, Unseen
from ..watch.schedules import Pace
from ..watch.watch import Watch


class Gradients(Probe):
    check, pace, looks_back = "gradients", Pace.REPLAYS, True

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._mode = MODES[self.subject.spec.precision]
        self._earlier = len(self.measured.gradient_checks)  # those from before a run was healed
        self._told = False
        self._narrow: Sequence[str] = ()

    def applies(self) -> bool:
        # Quantising blows up any difference between two passes. Its twin makes this check for it.
        return self.subject.spec.precision != "fp32" and not self._mode.quantised

    def look(self) -> Found:
        watch, checks, limits = self.watch, self.measured.gradient_checks, self._mode.format
        if watch.replays.is_resting() and not needs_other_batches(checks, limits):
            return
        try:
            watch.replays.hold(watch.step, watch.batch)
            answers = watch.replays.ask(self._compare)
        except Unseen:
            checks.append(GradientCheck(watch.step))  # so that a doubt comes to its end
            raise
        rank = max(
            answers, key=lambda rank: (gradients_are_wrong(answers[rank], limits), answers[rank].error)
        )
        checks.append(answers[rank])
        if self._narrow:
            yield (
                f"{self._narrow[0]}{' and its like refuse' if self._narrow[1:] else ' refuses'} fp32, so the "
                "gradient check cannot see what 16 bits lose there."
            )
        own = checks[self._earlier :]
        wrong = None if self._told or needs_other_batches(own, limits) else first_wrong(own, limits)
        if wrong:
            self._told = True
            fault = wrong.precision_fault or Fault(Kind.DRIFT, step=wrong.step)
            yield Diagnosis(fault, None if wrong.diffuse else True, ends_the_run=False, rank=rank)

    def _compare(self, moment: Moment) -> GradientCheck:
        replays = self.watch.replays
        comparison = compare_with_fp32(replays.replayer, moment, replays.replayer.policy, self.watch.floors)
        if not replays.replayer.pager.budget:  # whatever outlives the paging is made whole
            replays.unwrapped = comparison.own
        if comparison.check.error is None:
            error = comparison.error
            outcome = f"raised {exceptions.summary(error)}" if error else "is not finite."
            raise Unseen(f"A replay of step {moment.step:,} {outcome}")
        self._narrow = comparison.narrow
        return comparison.check
