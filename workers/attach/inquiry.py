"""Replays one rank's part of a step, to locate its fault and to find the modules that cure it."""

import os
from dataclasses import dataclass, field, replace
from typing import Any
from unittest.mock import patch

import torch

from ..diagnosis import exceptions
from ..diagnosis.precision_check import compare_with_fp32
from ..diagnosis.search import modules_that_cure, trouble
from ..precision.islands import contains, select
from ..probes.failures import Failures
from ..runtime.tensors import HALF
from ..schema.gradient_rule import first_wrong, needs_other_batches
from ..schema.records import Fault, GradientCheck
from ..schema.thresholds import BATCHES_TO_CONFIRM
from . import bad_data
from .gauges import Gauges
from .listener import Pass
from .subject import MicroBatch

_BYTES_A_WEIGHT = 24  # on the host: weights, and the gradients of two passes with their differences


@dataclass(frozen=True)
class Cure:
    modules: list[str]  # to run in fp32
    whole: bool  # no smaller set helps, so these are all that the loop calls
    share: float  # of the parameters


@dataclass(frozen=True)
class Finding:
    fault: Fault | None = None
    fp32_same_step: bool | None = None
    cure: Cure | None = None
    checks: list[GradientCheck] = field(default_factory=list)  # where the step was finite
    rank: int = 0


class Inquiry:
    def __init__(self, gauges: Gauges, step: int, passes: list[Pass]) -> None:
        self._gauges, self._replayer, self._passes = gauges, gauges.replayer, passes
        self._subject, self._step = gauges.subject, step
        self._batch = [MicroBatch(each.tape) for each in passes]
        self._failures = Failures(gauges.subject, gauges.states, gauges.replayer)
        moment = gauges.states.moment(step, self._batch)
        assert moment
        self.moment = moment

    @property
    def complete(self) -> bool:
        return all(each.tape.complete for each in self._passes)

    def own_autocast(self) -> torch.dtype | None:
        """The format of an autocast that the step's own code turns on."""
        found, enter = [], torch.autocast.__enter__

        def noting(context: Any) -> Any:
            if context._enabled:
                found.append(context.fast_dtype)
            return enter(context)

        with patch.object(torch.autocast, "__enter__", noting):
            self._replayer.run(self.moment, self._replayer.fp32)
        return next((dtype for dtype in found if dtype in HALF), None)

    def nonfinite(self, phase: str, earlier: list[Pass], exploded: bool) -> Finding:
        replayed = self._replayer.run(self.moment, self._replayer.policy)
        if replayed.error is not None or not self.complete:
            reason = "a part of the loss came by a way that is not recorded, such as a hook"
            if replayed.error is not None:
                reason = f"its replay raised {exceptions.summary(replayed.error)}"
            self._batch = [MicroBatch(each.tape, model_only=True) for each in self._passes]
            self.moment = replace(self.moment, batch=self._batch)
            replayed = self._replayer.run(self.moment, self._replayer.policy)
            if replayed.sound or replayed.error is not None:
                return unlocated(self._step, phase, reason)
        fault = self._failures.nonfinite(self._step, self._batch, phase).fault
        if fault is None or replayed.sound or fault.phase == "optimizer":
            return Finding(fault)
        fp32 = self._replayer.run(self.moment, self._replayer.fp32)
        if fp32.sound:
            return Finding(fault, True, self._cure())
        if fp32.error is not None:
            return Finding(fault)
        return Finding(bad_data.explained(fault, self._passes, earlier, self._fails_in_fp32, exploded), False)

    def skipped(self, earlier: list[Pass], exploded: bool) -> Finding:
        """Skipping is the scaler's job. It is a fault where even the lowest scale would not have helped."""
        if not self.complete:
            return Finding()
        lowest = self._subject.spec.train.min_loss_scale
        replayed = self._replayer.run(replace(self.moment, loss_scale=lowest), self._replayer.policy)
        if replayed.sound or replayed.error is not None:
            return Finding()
        self._subject.scaler.scale = min(1.0, self.moment.loss_scale)
        self.moment = replace(self.moment, loss_scale=self._subject.scaler.scale)
        found = self.nonfinite("backward", earlier, exploded)
        message = found.fault.message if found.fault else ""
        return replace(
            found, fault=found.fault and replace(found.fault, message=f"{message} No loss scale helps.")
        )

    def raised(self, error: Exception) -> Finding:
        found = self._failures.raised(error, self._step, self._batch)
        return Finding(
            found.fault, found.fp32_same_step, self._cure() if found.fault and found.fp32_same_step else None
        )

    def compared(self, others: list[list[Pass]]) -> Finding:
        """With fp32. An error that no one op explains may be one batch's, so `others` then have their say."""
        limits, checks = self._replayer.policy.mode.format, [self._check(self._passes)]
        if needs_other_batches(checks, limits):
            checks += map(self._check, others)
            if len(checks) < BATCHES_TO_CONFIRM:
                return Finding()
        if any(check.error is None for check in checks):
            return Finding()
        if checks[0].diffuse or first_wrong(checks, limits) is not checks[0]:
            return Finding(checks=checks)
        return Finding(checks[0].precision_fault, True, self._cure(), checks)

    def _check(self, passes: list[Pass]) -> GradientCheck:
        moment = replace(self.moment, batch=[MicroBatch(each.tape) for each in passes])
        return compare_with_fp32(self._replayer, moment, self._replayer.policy, self._gauges.floors).check

    def _fails_in_fp32(self, batch: list[MicroBatch]) -> bool:
        batch = [MicroBatch(each.tape, each.tensors, self._batch[0].model_only) for each in batch]
        replayed = self._replayer.run(replace(self.moment, batch=batch), self._replayer.fp32)
        return replayed.error is None and not replayed.sound

    def _cure(self) -> Cure | None:
        replayer, floors = self._replayer, self._gauges.floors
        modules = modules_that_cure(replayer, self.moment, floors)
        whole = modules is None
        if modules is None:
            called = [self._subject.names[module] for each in self._passes for module in each.tape.modules]
            modules = list(select(replayer.model, called))
            if not modules or trouble(
                replayer, self.moment, replace(replayer.policy, fp32_modules=modules), floors
            ):
                return None
        sizes = {name: weight.numel() for name, weight in self._subject.parallel.parameters.items()}
        inside = sum(
            size for name, size in sizes.items() if any(contains(module, name) for module in modules)
        )
        return Cure(modules, whole, inside / max(1, sum(sizes.values())))


def unlocated(step: int, phase: str, reason: str) -> Finding:
    message = (
        f"The step went non-finite. It could not be traced, as {reason.splitlines()[0][:300].rstrip('.')}."
    )
    return Finding(Fault("nonfinite", phase=phase, step=step, message=message))


def fits_the_host(weights: int) -> bool:
    """Unlike a GPU, a host that runs out of memory ends the process."""
    return weights * _BYTES_A_WEIGHT < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
