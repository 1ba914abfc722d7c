"""Whether checkpointing, sharding or compiling changed what the model computes."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from ..diagnosis.moment import Moment
from ..schema.modes import MODES
from ..schema.records import Fault, GradientCheck
from ..watch.probe import Found, Probe, Unseen
from ..watch.schedules import Pace
from ..watch.watch import Watch
from . import equivalence
from .collectives import Collectives


class Wrap(Probe):
    check, pace = "wrap", Pace.REPLAYS

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._collectives = Collectives()

    def applies(self) -> bool:
        spec = self.subject.spec
        is_wrapped = spec.is_wrapped or spec.train.compile or spec.world_size > 1
        return is_wrapped and not MODES[spec.precision].quantised  # whose twin makes this check for it

    def forward(self) -> AbstractContextManager[Any]:
        subject = self.subject
        is_needed = subject.ranks.size > 1 and not (subject.spec.train.compile or subject.is_live)
        return self._collectives.noting() if is_needed else nullcontext()

    def look(self) -> Found:
        watch, subject, checks = self.watch, self.subject, self.measured.gradient_checks
        if subject.is_live:
            raise Unseen("Only a trial can set a wrapped step beside a plain one, as `check script:` does.")
        if not checks or checks[-1].step != watch.step:
            checks.append(GradientCheck(watch.step))
        if updated := subject.recomputation.updated:
            self.measured.warn(
                f"{updated[0]} updates running statistics inside a checkpointed block. They are updated once "
                "here, but torch's own checkpoint would update them twice a step."
            )
        faults = subject.ranks.gather(equivalence.recomputation_fault(subject, watch.step))
        faults.append(equivalence.drifted_ranks(subject, watch.step) if subject.ranks.size > 1 else None)
        fault, error, warnings = next(filter(None, faults), None), None, list[str]()
        try:
            error, replayed_fault, warnings = self._replayed()
            fault = fault or replayed_fault
        except Unseen:
            if fault is None:
                raise
        checks[-1] = replace(checks[-1], wrap_error=error, wrap_fault=fault)
        return [*warnings, *([fault] if fault else [])]

    def _replayed(self) -> tuple[float | None, Fault | None, list[str]]:
        watch, subject, replays = self.watch, self.subject, self.watch.replays
        calls, self._collectives.calls = self._collectives.calls, []
        replays.hold(watch.step, watch.batch)
        gradients = equivalence.collect_gradients(subject, replays.replayer.pager)

        def question(moment: Moment) -> tuple[float | None, Fault | None, list[str]]:
            replayer, unwrapped = replays.replayer, replays.unwrapped
            # On a GPU the comparison with fp32 drew its masks in another way than the trial does.
            if unwrapped is None or (subject.ranks.device.type == "cuda" and unwrapped.drew_random_numbers):
                unwrapped = replayer.run(moment, replayer.policy)
            checker = equivalence.Equivalence(subject, replayer, calls)
            return *checker.check(moment, gradients, unwrapped, watch.floors.norm), checker.warnings

        return replays.ask(question)[0]
