"""Calls a list of probes at the moments of each step, and keeps account of what each saw and did not."""

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ..diagnosis import exceptions
from ..diagnosis.precision_check import Floors
from ..runtime import randomness
from ..runtime.conduct import Backward
from ..runtime.subject import StepHooks, Subject
from ..runtime.tensors import dtypes_of
from ..schema import serial
from ..schema.gradient_rule import needs_other_batches
from ..schema.modes import MODES
from ..schema.records import FINITE, NO_TURN, Check, Fault, Finding, Measurements, Series, Step
from ..schema.vocabulary import State, Status
from .history import History
from .probe import At, Diagnosis, Probe, Unseen
from .replays import Replays
from .schedules import Pace, Schedule
from .triage import Triage

_LONG_PAST = 10  # steps since the last replay, from which the run's last step gets one


class Watch(StepHooks):
    """A loop calls `before_step`, then the hooks, and `complete` at its end. Every rank must call each.

    What a step came to is left in `diagnosis`. Whether to stop is the loop's decision.
    """

    def __init__(
        self, subject: Subject, probes: Sequence[type[Probe]], schedule: Schedule, measured: Measurements
    ) -> None:
        self.subject, self.schedule, self.measured = subject, schedule, measured
        self.history, self.replays = History(measured, schedule.most_steps_kept), Replays(subject)
        self.diagnosis: Diagnosis | None = None
        # The current step, for the probes to read.
        self.step, self.last, self.loss, self.grad_norm = 0, False, math.nan, math.nan
        self.batch: Any = None
        self.sound_batch: Any = None  # of the last step that was finite
        self.seconds = 0.0
        self.saved_before: int | None = None  # the step that a user's latest checkpoint would go on with
        self.own_tensors: list[Tensor] = []  # the probes', which do not count towards the run's memory
        self.starts_on_the_grid = False
        self._triage = Triage(self)
        self._paces: set[Pace] = set()
        self._put_off: set[Pace] = set()
        self._due: list[Probe] = []
        self._replayed_at = -1
        self._probes = [probe for kind in probes if (probe := kind(self)).applies()]
        self._describe()

    def before_step(self, step: int, batch: Any, last: bool = False) -> None:
        """`batch` is what the subject's `rerun` takes."""
        subject = self.subject
        self.step, self.batch, self.last, self.seconds, self.diagnosis = step, batch, last, 0.0, None
        counts = dict.fromkeys(Pace, step) | {Pace.UPDATES: subject.updates}
        self._paces = {pace for pace in Pace if self.schedule.holds(pace, counts[pace], last)} | self._put_off
        if self._needs_another_replay():
            self._paces.add(Pace.REPLAYS)
        self._put_off, self._due = set(), [probe for probe in self._probes if probe.is_due()]
        replayed = any(probe.pace is Pace.REPLAYS for probe in self._due)
        self.replays.states.before_step(replayed)
        # cuDNN's RNNs reseed their dropout whenever the state is set, as a replay sets it.
        if replayed and not subject.is_live:
            randomness.restore(randomness.capture(subject.ranks.device))
        subject.recomputation.active = replayed
        self._scale, self._lr = subject.scaler.scale, subject.lr

    def is_due(self, pace: Pace) -> bool:
        return pace in self._paces

    def put_off(self, *paces: Pace) -> None:
        """Those of them that are due in this step are so in the next instead."""
        self._put_off |= self._paces.intersection(paces)
        self._paces.difference_update(paces)
        self._due = [probe for probe in self._due if probe.pace not in paces or probe.is_due()]

    @property
    def is_busy(self) -> bool:
        """Whether a probe may speak to the other ranks in this step."""
        return any(probe.pace is not Pace.EVERY_STEP for probe in self._due)

    def wakes_at(self, loss: float) -> bool:
        """Whether that loss makes a probe speak to the other ranks, though the step is not busy."""
        return any(probe.wakes_at(loss) for probe in self._due)

    def computing(self) -> AbstractContextManager[Any]:
        return self._around(lambda probe: probe.computing())

    def forward(self) -> AbstractContextManager[Any]:
        return self._around(lambda probe: probe.forward())

    def backward(self, done: Backward) -> AbstractContextManager[Any]:
        return self._around(lambda probe: probe.backward(done))

    def after_backward(self, loss: float, grad_norm: float, own_loss: float = math.nan) -> None:
        """`own_loss` is this rank's, where each replays only its own part."""
        self.loss, self.grad_norm = loss, grad_norm
        self._look(At.PASSES)
        if self.is_sound:
            self._triage.skipped_in_a_row = 0
            self._look(At.GRADIENTS)
            self._replayed_at = self.step if self.is_due(Pace.REPLAYS) else self._replayed_at
            self.sound_batch = self.batch
        else:
            self.put_off(Pace.REPLAYS)
            self.replays.release()
            self._note(FINITE, self._triage.nonfinite(own_loss))
        if not self.subject.is_live:  # whose owner may want to look for a cure first
            self.replays.release()

    @property
    def is_sound(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)

    @contextmanager
    def updating(self) -> Iterator[None]:
        last = self.history.last
        if self.schedule.waits_for_warm_up and last and self.subject.lr > last.lr:
            self.put_off(Pace.UPDATES, Pace.REHEARSALS)
        with self._around(lambda probe: probe.updating()):
            yield
        self._look(At.UPDATE)
        self.own_tensors = []

    def after_step(self, record: Step | None = None) -> None:
        """A loop that measures its own steps gives their `record`."""
        self._look(At.END_OF_STEP)
        own = Step(self.loss, self.grad_norm, self._scale, self._lr, self.is_sound, self.seconds)
        self.history.add(self.step, record or own)

    def look_back(self) -> None:
        """For a loop whose last step was known to be that only afterwards."""
        if self.sound_batch is not None:
            self.before_step(self.history.step, self.sound_batch, last=True)
            for probe in [probe for probe in self._due if probe.looks_back]:
                if not (self.diagnosis and self.diagnosis.ends_the_run):
                    self._have_look(probe, optional=probe.pace is not Pace.EVERY_STEP)

    def on_error(self, error: Exception, step: int, batch: Any) -> bool:
        """Whether the error is a finding about the set-up. Needs no other rank, as they may be waiting."""
        measured = self.measured
        self.step, self.batch, self.diagnosis = step, batch, None
        measured.traceback = "".join(traceback.format_exception(error))
        exceptions.leave_checkpoints(error)
        self.replays.release()
        self._note(FINITE, self._triage.raised(error))
        if measured.fault is None:
            return False
        for probe in self._probes:
            probe.complete(measured)
        if self.subject.ranks.device.type == "cpu" and exceptions.is_cpu_limit(error):
            measured.status, measured.fault = Status.SKIPPED, None
            measured.reason = f"Only a GPU can tell, as the CPU lacks a kernel. {exceptions.summary(error)}"
        return True

    def validated(self, steps_done: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.measured.validation.setdefault(name, Series()).add(steps_done, value)

    def complete(self, measured: Measurements) -> None:
        """Sums up into `measured`, which for a run that goes on is a copy. Needs no other rank."""
        for probe in self._probes:
            probe.complete(measured)
        measured.dtypes = measured.dtypes | {"optimizer": dtypes_of(self.subject.optimizer_state())}

    def state_dict(self) -> dict[str, Any]:
        """Plain data, with the measurements. Its keys are part of a checkpoint's format."""
        own = {key: value for probe in self._probes for key, value in probe.state().items()}
        return own | {"measured": serial.plain(self.measured), "skips": self._triage.skips_looked_into}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        measured = self.measured
        vars(measured).update(vars(serial.parse(Measurements, state["measured"])))
        measured.resumed_at = len(measured.losses)
        self._triage.skips_looked_into = state["skips"]
        for probe in self._probes:
            probe.resume(state)
        self._describe()

    @property
    def floors(self) -> Floors:
        measured = self.measured
        norms = (norm for norm, applied in zip(measured.grad_norms, measured.applied, strict=True) if applied)
        return Floors.of(next(norms, None), measured.adam_eps, self.starts_on_the_grid)

    def _needs_another_replay(self) -> bool:
        """Beside those of the schedule: a first one, one to settle a doubt, and one at the end."""
        checks = self.measured.gradient_checks
        if Pace.REPLAYS not in self.schedule.rhythms:
            return False
        if self._replayed_at < 0 or needs_other_batches(checks, MODES[self.subject.spec.precision].format):
            return True
        # Ranks can drift apart only after an update, so they need a second look however short the run.
        needs_a_second = self.subject.ranks.size > 1 and len(checks) == 1
        return self.last and self.step - self._replayed_at >= (1 if needs_a_second else _LONG_PAST)

    def _around(self, context_of: Callable[[Probe], AbstractContextManager[Any]]) -> ExitStack:
        with ExitStack() as stack:
            for probe in self._due:
                stack.enter_context(context_of(probe))
            return stack.pop_all()

    def _look(self, at: At) -> None:
        for probe in self._due:
            if probe.at is at:
                self._have_look(probe)

    def _have_look(self, probe: Probe, optional: bool = False) -> None:
        """An `optional` look that cannot be had takes nothing from the earlier ones."""
        try:
            found = list(probe.look())
        except Unseen as reason:
            if not optional or self.measured.check(probe.check).reason == NO_TURN:
                self.measured.mark(Check(probe.check, State.SKIPPED, str(reason)))
            return
        if not probe.applies():  # which only its look could tell
            self.measured.checks = [check for check in self.measured.checks if check.name != probe.check]
            return
        self.measured.mark(Check(probe.check, State.PASSED))
        for each in found:
            if isinstance(each, str):
                self.measured.warn(each)
            elif isinstance(each, Finding):
                self.measured.find(each)
            else:
                self._note(
                    probe.check, Diagnosis(each, ends_the_run=False) if isinstance(each, Fault) else each
                )

    def _note(self, check: str, found: Diagnosis) -> None:
        measured = self.measured
        if found.fault is None:
            return
        self.measured.mark(Check(check, State.FAILED, fault=None if found.ends_the_run else found.fault))
        if found.ends_the_run:
            measured.status, measured.fault = Status.FAILED, found.fault
            measured.fp32_same_step = found.fp32_same_step
        if found.ends_the_run or self.diagnosis is None:
            self.diagnosis = found

    def _describe(self) -> None:
        subject, measured = self.subject, self.measured
        device = subject.ranks.device
        measured.hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        eps = (optimizer.param_groups[0].get("eps") for optimizer in subject.optimizers)
        measured.adam_eps = next((value for value in eps if isinstance(value, float)), None)
        measured.dtypes["weights"] = dtypes_of(subject.parallel.parameters.values())
        self._replayed_at = measured.gradient_checks[-1].step if measured.gradient_checks else -1
        self.measured.mark(Check(FINITE, State.PASSED))
        names = [FINITE, *(probe.check for probe in self._probes if probe.check)]
        measured.checks = list(map(measured.check, dict.fromkeys(names)))
        if subject.recorded and self.schedule.rhythms:
            measured.checks += subject.recorded.checks
            for finding in subject.recorded.findings:
                measured.find(finding)
