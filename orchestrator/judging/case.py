"""What a rule is given of a trial, and what it may decide."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..workers.schema import thresholds
from ..workers.schema.modes import MODES, twin_mode
from ..workers.schema.records import Fault, Measurements, Series
from ..workers.schema.spec import Spec
from ..workers.schema.vocabulary import Kind, Status, Verdict
from . import curves, stalls
from .curves import Gap

WRAP_FAULTS = (Kind.RECOMPUTE_MISMATCH, Kind.SHARD_MISMATCH)


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str
    fault: Fault | None = None
    gap: Gap | None = None
    needs_replicas: int = 0  # runs of the twin to have in all before the verdict is final
    parted_at: int | None = None  # the step from which its loss stays above its twin's
    check: str = ""  # that decided


@dataclass
class Case:
    spec: Spec
    measured: Measurements
    twin: Measurements | None
    replicas: Sequence[Measurements]
    exact_twin: bool  # False where the twin only fitted with smaller micro-batches
    of_twin: Judgement | None  # for a quantised trial, whose twin is not fp32 and has a verdict of its own

    def __post_init__(self) -> None:
        self.base, self.mode = twin_mode(self.spec.precision), MODES[self.spec.precision]
        self.is_reference = self.spec.is_reference and not self.measured.watched
        if self.mode.quantised:  # its twin lags as much
            self.measured = replace(self.measured, lags=Series())

    @cached_property
    def finished_twin(self) -> Measurements | None:
        return self.twin if self.twin and self.twin.status == Status.FINISHED else None

    @cached_property
    def twins_trouble(self) -> str | None:
        return unsound(self.twin, self.base) if self.twin else None

    @cached_property
    def gap(self) -> Gap | None:
        """None unless both runs finished, and the twin trained soundly."""
        twin = self.finished_twin
        if twin is None or self.measured.status != Status.FINISHED or self.twins_trouble or not moved(twin):
            return None
        gap = curves.gap(self.measured, twin, self.replicas)
        return (
            replace(gap, floor=thresholds.QUANTISED_FLOORS * gap.floor)
            if gap and self.mode.quantised
            else gap
        )


def unsound(run: Measurements, mode: str = "fp32") -> str | None:
    """What went wrong with the numbers of a run that others are judged against."""
    if run.fault and run.fault.kind not in (Kind.OUT_OF_MEMORY, *WRAP_FAULTS):
        return f"{mode} itself goes non-finite at step {run.fault.step}"
    if run.status == Status.FINISHED and (how := curves.divergence(run)):
        return f"{mode} itself diverges: {how}"
    return None


def moved(run: Measurements) -> bool:
    if stalls.carries(run):  # its weights may stand still for a while, and lose nothing
        return any(run.applied)
    return any(check.moved for check in run.update_checks) or (not run.update_checks and any(run.applied))
