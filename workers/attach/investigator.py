"""Decides which steps are replayed and by which rank, and what follows from the findings."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import nn

from ..diagnosis import exceptions
from ..runtime.tensors import local
from ..schema.records import Fault
from ..schema.spec import Train
from ..schema.thresholds import BATCHES_TO_CONFIRM
from . import healing
from .gauges import Gauges, Seldom
from .inquiry import Finding, Inquiry, fits_the_host, unlocated
from .interception import Interception
from .isolation import replaying
from .listener import Pass, Update
from .peers import Peers, rank_and_size
from .run import Audience, Run
from .saved_step import save_step
from .tape import Output

_FREE_INQUIRIES, _STEPS_FOR_ANOTHER = 8, 100  # into steps that end with no change to the model
_SKIPS_FOR_ANOTHER = 8  # in a row, as while a loss scaler settles
_UNEXPLAINED_SKIPS = 4  # in a row, where a scale that has grown too far costs one or two
_MOST_HELD_BACK = 50  # updates in a row, after which healing has failed
_MOST_WARNINGS = 20  # of faults after the first
_EXPLODED = 100  # times the first loss

Question = Callable[[Inquiry], Finding]


class Investigator:
    """Every rank must call the same methods, but for `at_the_end`."""

    def __init__(self, run: Run, audience: Audience, on_fault: str) -> None:
        self.on_fault = on_fault
        self.stop_at: Fault | None = None
        self.recent: deque[list[Pass]] = deque(maxlen=BATCHES_TO_CONFIRM)  # updates that went well
        self.holding = False  # the last update was held back
        self._run, self._audience = run, audience
        self._inquiries = self._held_in_a_row = self._skipped_in_a_row = 0

    @property
    def looking(self) -> bool:
        """After a step has failed, a run that is not healed has nothing more to show."""
        first = self._run.outcome.first
        return first is None or bool(first.checks) or self.on_fault == "heal"

    @property
    def _gauges(self) -> Gauges:
        assert self._run.gauges
        return self._run.gauges

    @property
    def _healthy(self) -> list[Pass]:
        return self.recent[-1] if self.recent else []

    def find_hidden_autocast(self, passes: list[Pass]) -> None:
        """Compiled code hides its autocast, which an uncompiled replay shows."""
        habits = self._run.recorder.habits

        def question(inquiry: Inquiry) -> Finding:
            habits.autocast = inquiry.own_autocast()
            habits.inner_autocast = habits.autocast is not None
            return Finding()

        if habits.compiles and not habits.autocast and self._can_replay(harmlessly=True):
            self._inquire(passes[:1], True, question)

    def went_well(self, passes: list[Pass]) -> None:
        run, habits, cadence = self._run, self._run.recorder.habits, Seldom()
        self.holding = False
        self.recent.append(passes)
        self._held_in_a_row = self._skipped_in_a_row = 0
        wrong_already = run.outcome.first is not None and self.on_fault != "heal"
        reduced = self._gauges.subject.spec.precision != "fp32"
        due = cadence.comparison(run.step, early=self.on_fault == "heal")
        compares = reduced and due and not wrong_already
        ranges = (habits.compiles or habits.counts_ops) and cadence.ranges_by_replay(run.step)
        if (compares or ranges) and self._can_replay(harmlessly=True):
            self._replay_a_healthy_step(compares, ranges)

    def failed(self, update: Update, losses: Sequence[float]) -> None:
        """`losses` are each rank's own."""
        outcome = self._run.outcome
        guilty = [rank for rank, loss in enumerate(losses) if not math.isfinite(loss)]
        scaler_copes = not guilty and (update.loss_scale or 0.0) >= Train().min_loss_scale
        finding = (
            self._why_skipped(update.passes) if scaler_copes else self._why_nonfinite(update.passes, guilty)
        )
        if scaler_copes and finding.fault is None:
            return
        outcome.last_failed = self._run.step
        if self.on_fault == "heal":
            update.hold_back = self.holding = True
            outcome.held_back += 1
            self._held_in_a_row += 1
            healing.restore_spoiled_buffers(self._gauges.subject, self._gauges.states.local_state())
        self._conclude(finding)
        if self._held_in_a_row >= _MOST_HELD_BACK and outcome.first:
            self._audience.tell(f"{_MOST_HELD_BACK} updates in a row were held back, so the run is stopped.")
            self.stop_at = outcome.first.fault

    def spoiled_weights(self, fault: Fault | None) -> None:
        """`fault` is what this rank's update probe found."""
        self._conclude(self._agreed(Finding(fault)))

    def at_the_end(self, error: BaseException | None, interception: Interception) -> None:
        """Asks no other rank, as they may be gone or waiting."""
        run, is_first = self._run, self._run.peers.rank == 0
        if run.gauges is None and error is None:
            return
        loop, run.peers, self.on_fault = run.fit_gauges().subject, Peers(), "continue"
        if loop.parallel.sharded or not self._can_replay():
            return
        if error is not None:
            self._why_raised(error, interception)
        elif is_first and self._healthy and loop.spec.precision != "fp32" and run.outcome.first is None:
            self._replay_a_healthy_step(compares=True, ranges=False)

    def _why_skipped(self, passes: list[Pass]) -> Finding:
        due = self._skipped_in_a_row % _SKIPS_FOR_ANOTHER == 0
        self._skipped_in_a_row += 1
        unseen = self._run.peers.size < rank_and_size()[1] or not all(each.tape.complete for each in passes)
        if unseen and self.recent and self._skipped_in_a_row == _UNEXPLAINED_SKIPS:
            first = self._run.step + 1 - _UNEXPLAINED_SKIPS
            reason = "a rank or a part of the loss is not followed. The scaler has skipped each step since"
            return unlocated(first, "backward", reason)
        if not (due and self._can_replay(harmlessly=True) and self._may_inquire()):
            return Finding()
        return self._inquire(
            passes, True, lambda inquiry: inquiry.skipped(self._healthy, self._has_exploded())
        )

    def _why_nonfinite(self, passes: list[Pass], guilty: list[int]) -> Finding:
        """`guilty` are the ranks whose own loss is not finite. With none, any rank may be the cause."""
        run, phase = self._run, "forward" if guilty else "backward"
        if not (self._may_inquire() or run.outcome.first is None):
            return Finding()
        if not self._can_replay():
            return unlocated(run.step, phase, "the host has too little memory for a replay")

        def question(inquiry: Inquiry) -> Finding:
            try:
                return inquiry.nonfinite(phase, self._healthy, self._has_exploded())
            except Exception as error:
                return unlocated(run.step, phase, f"the diagnosis met {exceptions.summary(error)}")

        return self._inquire(passes, run.peers.rank == guilty[0] if guilty else True, question)

    def _why_raised(self, error: BaseException, interception: Interception) -> None:
        """A loop may end before its update, because an op refused or because it saw a NaN itself."""
        run, passes, failed = self._run, interception.waiting, self._run.recorder.failed
        run.step = run.next_step
        spoiled = [
            output
            for output, tensor in run.recorder.unspent()
            if local(tensor).isnan().any() or (tensor.numel() == 1 and local(tensor).isinf().any())
        ]
        if spoiled:
            passes = [interception.unfinished(max(spoiled, key=lambda output: output.call.order))]
        if spoiled or not all(each.loss.isfinite() for each in passes):
            self._conclude(self._why_nonfinite(passes, guilty=[0]))
        elif isinstance(error, Exception) and error in (interception.backward_error, failed and failed[1]):
            exceptions.leave_checkpoints(error)
            passes = [interception.unfinished(Output(failed[0], 0))] if failed else passes[-1:]
            self._conclude(self._inquire(passes, True, lambda inquiry: inquiry.raised(error)))

    def _replay_a_healthy_step(self, compares: bool, ranges: bool) -> None:
        gauges = self._gauges

        def question(inquiry: Inquiry) -> Finding:
            if ranges:
                gauges.read_ranges(inquiry.moment)
            return inquiry.compared(list(self.recent)[:-1]) if compares and inquiry.complete else Finding()

        finding = self._inquire(self._healthy, self._run.peers.rank == 0, question)
        gauges.measured.gradient_checks += finding.checks
        self._conclude(finding)

    def _may_inquire(self) -> bool:
        allowed = self._inquiries < _FREE_INQUIRIES + self._run.step // _STEPS_FOR_ANOTHER
        self._inquiries += allowed
        return allowed

    def _has_exploded(self) -> bool:
        losses, last = self._run.history.measured.losses, self._run.history.last
        return last is not None and math.inf > abs(last.loss) > _EXPLODED * max(1.0, abs(losses[0]))

    def _can_replay(self, harmlessly: bool = False) -> bool:
        loop = self._gauges.subject
        # Setting the random state, as a replay does, makes cuDNN's RNNs draw other dropout masks.
        recurrent = any(isinstance(module, nn.RNNBase) and module.dropout for module in loop.names)
        if harmlessly and recurrent and loop.ranks.device.type == "cuda":
            return False
        return fits_the_host(sum(weight.numel() for weight in loop.parallel.parameters.values()))

    def _inquire(self, passes: list[Pass], asked: bool, question: Question) -> Finding:
        """The ranks that are `asked` replay their own part of the step."""
        run, gauges = self._run, self._gauges
        with gauges.subject.parallel.gathered(asked), replaying(gauges.subject.ranks.device):
            inquiry = Inquiry(gauges, run.step, passes) if asked else None
            finding = self._agreed(question(inquiry) if inquiry else Finding())
            gauges.forget_the_copy()
            if finding.fault and run.outcome.first is None:
                if inquiry and finding.rank == run.peers.rank:
                    self._save(inquiry, passes)
                run.peers.gather(None)
        return finding

    def _save(self, inquiry: Inquiry, passes: list[Pass]) -> None:
        try:
            save_step(self._audience.folder / "step", inquiry.moment, passes)
        except Exception as error:  # such as a full disk
            self._audience.tell(f"The step could not be saved. {exceptions.summary(error)}")

    def _agreed(self, own: Finding) -> Finding:
        """Of the ranks' findings, the first that names a line, or else says anything."""
        peers = self._run.peers
        findings = peers.gather(replace(own, rank=peers.rank))
        finding = max(
            findings, key=lambda f: (bool(f.fault and f.fault.source), bool(f.fault), bool(f.checks))
        )
        if finding.fault is None or peers.size == 1:
            return finding
        message = f"On rank {finding.rank}: {finding.fault.message}"
        return replace(finding, fault=replace(finding.fault, message=message))

    def _conclude(self, finding: Finding) -> None:
        run, outcome, fault = self._run, self._run.outcome, finding.fault
        run.history.measured.fault = None
        if fault is None:
            return
        heals = self.on_fault == "heal"
        if outcome.first is None or (outcome.first.checks and not finding.checks):
            outcome.first = finding
        elif len(run.history.measured.warnings) < _MOST_WARNINGS:
            place = f" in {fault.module}" if fault.module else ""
            later = f"Step {fault.step:,} had a fault too, {fault.kind}{place}. {fault.message}"
            run.history.measured.warn(later)
            outcome.later.append(later)
        if finding.cure and (heals or outcome.first is finding):
            own = run.kept_in_fp32(outcome.spec.precision)
            outcome.cure = replace(finding.cure, modules=[m for m in finding.cure.modules if m not in own])
            if heals:
                run.heal(outcome.cure)
                self._inquiries = 0
        self._audience.found(finding, healed=heals and finding.cure is not None)
        if heals and fault.phase == "optimizer":
            self._audience.tell(
                "The update has spoiled the weights, which cannot be healed. The run is stopped."
            )
            self.stop_at = fault
        elif self.on_fault == "stop" and not finding.checks:
            self.stop_at = fault
