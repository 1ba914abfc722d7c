"""What follows a fault in a user's own run: its step is saved and cured, and the run stopped or healed."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import torch
from torch.utils.hooks import RemovableHandle

from ..diagnosis import exceptions
from ..diagnosis.moment import Moment
from ..diagnosis.search import modules_that_cure, trouble
from ..precision import islands
from ..precision.policy import Policy
from ..runtime.tensors import floats_in
from ..schema.records import Fault, Finding, Step
from ..schema.vocabulary import OnFault, Phase, Severity
from ..watch.probe import Diagnosis, Unseen
from ..watch.watch import Watch
from .peers import rank_and_size
from .saved_step import save_step

_MOST_HELD_BACK = 50  # updates in a row, after which healing has failed
_MOST_WARNINGS = 20  # of faults after the first


@dataclass(frozen=True)
class Islands:
    """The modules that cure a step if they run in fp32."""

    modules: list[str]
    whole: bool  # no smaller set helps, so these are all that the loop calls
    share: float  # of the parameters


class Audience(Protocol):
    folder: Path

    def take_place(self, rank: int, leads: bool, alone: bool) -> None: ...

    def step_folder(self) -> Path: ...

    def stepped(self, step: int, record: Step) -> None: ...

    def found(self, diagnosis: Diagnosis, cure: Islands | None, held_back: bool) -> None: ...

    def noticed(self, finding: Finding) -> None: ...

    def tell(self, line: str) -> None: ...


class Responder:
    def __init__(self, audience: Audience, on_fault: OnFault, accepted: Collection[str] = ()) -> None:
        self.on_fault, self._audience, self._accepted = on_fault, audience, accepted
        self._told: list[Finding] = []
        self.first: Diagnosis | None = None
        self.later: list[str] = []  # the warnings that stand for further faults
        self.cure: Islands | None = None
        self.stop_at: Fault | Finding | None = None
        self.healed_at: int | None = None  # the step after which `cure` was applied to the live model
        self.hooks: list[RemovableHandle] = []  # with which it was
        self.last_failed: int | None = None
        self.held_back = self._held_in_a_row = 0
        self.kept_in_fp32: list[str] = []  # by the model itself
        self.roots: list[str] = []  # the variables that the modules' names begin with, if several

    @property
    def looking(self) -> bool:
        """After a step has failed, a run that is not healed has nothing more to show."""
        return self.first is None or not self.first.ends_the_run or self.on_fault == OnFault.HEAL

    @property
    def holding(self) -> bool:
        return self._held_in_a_row > 0

    @property
    def healed(self) -> list[str]:
        return self.cure.modules if self.cure and self.hooks else []

    def respond(self, watch: Watch, after_the_update: bool = False) -> bool:
        """To what the Watch has just found. Returns whether the update is held back. Every rank must ask."""
        if watch.subject.ranks.size < rank_and_size()[1]:  # one rank alone would leave the others stuck
            self.on_fault = OnFault.CONTINUE
        found, watch.diagnosis, watch.measured.fault = watch.diagnosis, None, None
        is_the_scalers = watch.subject.scaler.enabled and not found and math.isfinite(watch.loss)
        failed = not (after_the_update or watch.is_sound or is_the_scalers)
        holds = failed and self.on_fault == OnFault.HEAL
        if not after_the_update:
            self._held_in_a_row = self._held_in_a_row + 1 if holds else 0
        if failed:
            self.last_failed = watch.step
        if holds:
            self.held_back += 1
            _restore_spoiled_buffers(watch)
        try:
            if found and found.fault:
                self._conclude(watch, found, holds)
        finally:
            watch.replays.release()
        self._tell_findings(watch.measured.findings)
        if self._held_in_a_row >= _MOST_HELD_BACK and self.first and not self.stop_at:
            self._audience.tell(f"{_MOST_HELD_BACK} updates in a row were held back, so the run is stopped.")
            self.stop_at = self.first.fault
        return holds

    def _tell_findings(self, findings: list[Finding]) -> None:
        for finding in (each.given(self._accepted) for each in findings if each not in self._told):
            self._audience.noticed(finding)
            if self.on_fault == OnFault.STOP and finding.severity == Severity.FAULT:
                self.stop_at = self.stop_at or finding
        self._told = findings

    def _conclude(self, watch: Watch, found: Diagnosis, held_back: bool) -> None:
        heals, fault = self.on_fault == OnFault.HEAL, found.fault
        assert fault
        if watch.subject.ranks.size > 1 and fault.source:
            fault = replace(fault, message=f"On rank {found.rank}: {fault.message}")
            found = replace(found, fault=fault)
        is_first = self.first is None or (found.ends_the_run and not self.first.ends_the_run)
        cure = self._on_its_rank(watch, found, saves=self.first is None) if is_first or heals else None
        if is_first:
            self.first = found
        elif len(watch.measured.warnings) < _MOST_WARNINGS:
            place = f" in {fault.module}" if fault.module else ""
            self.later.append(f"Step {fault.step:,} had a fault too, {fault.kind}{place}. {fault.message}")
            watch.measured.warn(self.later[-1])
        if cure:
            self.cure = cure = replace(cure, modules=[m for m in cure.modules if m not in self.kept_in_fp32])
            if heals:
                self._heal(watch, cure)
        elif is_first and not self.hooks:
            self.cure = None
        self._audience.found(found, cure, held_back)
        if heals and fault.phase == Phase.OPTIMIZER and found.ends_the_run:
            self._audience.tell(
                "The update has spoiled the weights, which cannot be healed. The run is stopped."
            )
            self.stop_at = fault
        elif self.on_fault == OnFault.STOP and found.ends_the_run:
            self.stop_at = fault

    def _on_its_rank(self, watch: Watch, found: Diagnosis, saves: bool) -> Islands | None:
        def question(moment: Moment) -> Islands | None:
            if watch.subject.ranks.rank != found.rank:
                return None
            try:
                if saves and not watch.replays.replayer.pager.budget:
                    save_step(self._audience.step_folder(), moment)
            except Exception as error:  # such as a full disk
                self._audience.tell(f"The step could not be saved. {exceptions.summary(error)}")
            return _cure_of(watch, moment) if found.fp32_same_step else None

        with suppress(Unseen):
            return watch.replays.ask(question).get(found.rank)
        return None

    def _heal(self, watch: Watch, cure: Islands) -> None:
        """With hooks alone, so that the weights, the optimizer and the wrappers stay as they are."""
        for handle in self.hooks:
            handle.remove()
        loop = watch.subject
        modules = [loop.modules[name] for name in cure.modules]
        self.hooks = islands.add_boundaries(
            loop.model, modules, Policy.of(loop.spec, loop.ranks.device).weights
        )
        self.healed_at = watch.step
        if loop.spec.train.compile:
            for (
                module
            ) in modules:  # the compiler cannot follow a hook that leaves autocast for the next to restore
                module._compiled_call_impl = torch.compiler.disable(module._call_impl)
            torch.compiler.reset()  # nor does compiled code look for new hooks


def _cure_of(watch: Watch, moment: Moment) -> Islands | None:
    replayer, floors, subject = watch.replays.replayer, watch.floors, watch.subject
    modules = modules_that_cure(replayer, moment, floors)
    whole = modules is None
    if modules is None:
        called = [subject.names[module] for micro in moment.batch for module in micro.tape.modules]
        modules = list(islands.select(replayer.model, called))
        if not modules or trouble(replayer, moment, replace(replayer.policy, fp32_modules=modules), floors):
            return None
    sizes = {name: weight.numel() for name, weight in subject.parallel.parameters.items()}
    inside = sum(size for name, size in sizes.items() if any(islands.contains(m, name) for m in modules))
    return Islands(modules, whole, inside / max(1, sum(sizes.values())))


def _restore_spoiled_buffers(watch: Watch) -> None:
    """A forward pass that failed leaves NaN in running statistics, though its update is held back."""
    modules = watch.subject.modules
    for (name, key), saved in watch.replays.states.local_state().buffers.items():
        for buffer in floats_in(modules[name]._buffers.get(key) if name in modules else None):
            if buffer.shape == saved.shape and not buffer.isfinite().all():
                buffer.data.copy_(saved)
