"""Whether the fp32 trial of a script gives the script's own losses, and so stands for it."""

import math

from ..schema import thresholds
from ..schema.records import SCRIPT_LOSSES, Check
from ..schema.vocabulary import State
from ..watch.probe import At, Found, Probe, Unseen
from ..watch.watch import Watch


class ScriptLosses(Probe):
    """Rounding parts two runs little by little. A step of another kind parts them early, or all at once."""

    check, at = SCRIPT_LOSSES, At.PASSES

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._largest_gap = math.inf if watch.subject.updates else 0.0

    def applies(self) -> bool:
        return self.subject.recorded is not None and self.subject.recorded.is_followed

    def look(self) -> Found:
        recorded, step, loss = self.subject.recorded, self.watch.step, self.watch.loss
        assert recorded
        is_early = step < thresholds.SCRIPT_EARLY_STEPS
        if step >= len(recorded.losses) or not (recorded.in_fp32 or is_early):
            return ()
        own, share = (
            recorded.losses[step],
            thresholds.SCRIPT_GAP if recorded.in_fp32 else thresholds.SCRIPT_GAP_16,
        )
        gap, allowed = abs(loss - own), share * max(abs(own), abs(recorded.losses[0]))
        if not is_early:
            allowed = max(allowed, thresholds.SUDDEN_GAP * self._largest_gap)
        self._largest_gap = max(self._largest_gap, gap)
        if gap <= allowed or not math.isfinite(own) or self.measured.check(self.check).state == State.FAILED:
            return ()
        reason = f"At step {step:,} the script's own loss is {own:.5g}, and its fp32 trial's {loss:.5g}."
        if recorded.device != self.subject.ranks.device.type:
            raise Unseen(f"{reason} It ran on another kind of device, which draws other random numbers.")
        self.measured.mark(Check(self.check, State.FAILED, reason))
        return [
            f"{reason} It does something that a trial does not, such as changing weights or gradients by "
            "hand."
        ]
