"""Whether an update left a weight, or the optimizer's own state, non-finite."""

from ..diagnosis import optimizer_faults
from ..schema.modes import MODES
from ..watch.probe import At, Diagnosis, Found, Probe
from ..watch.schedules import Pace


class Weights(Probe):
    check, pace, at, looks_back = "weights", Pace.UPDATES, At.UPDATE, True

    def is_due(self) -> bool:
        # Only fp16 weights break in the update often enough to be worth a wait for the device at each step.
        return super().is_due() or MODES[self.subject.spec.precision].weights == "float16"

    def look(self) -> Found:
        subject = self.subject
        state = subject.optimizer_state() if super().is_due() else []
        if subject.ranks.any(
            not optimizer_faults.all_finite([*subject.parallel.parameters.values(), *state])
        ):
            faults = subject.ranks.gather(optimizer_faults.replay_update(subject, self.watch.step))
            yield Diagnosis(next(filter(None, faults), None))
