"""Replays one micro-batch with changes, and says whether, where and in which precision they leak."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...precision.policy import Policy
from ...runtime.subject import Part, Subject
from ...runtime.tensors import floats_in
from ...schema import thresholds
from ...schema.vocabulary import Mistake
from ..moment import Moment
from ..replay import Replayer
from .crossing import Crossing, Spoils, Traced
from .forms import as_rows
from .passes import FirstPass, Pass, Seen

T = TypeVar("T")
Changes = dict[str, Tensor]  # some of the batch's tensors, by name


class Unclear(Exception):
    """An experiment could not be made, for this reason."""


@dataclass
class Experiment:
    changes: Changes
    effect: Callable[[Seen, Seen], float]  # on what must stay as it was
    spoils: Spoils
    start: Changes | None = None  # of another shape, which rounds otherwise and draws other dropout masks


@dataclass(frozen=True)
class Leak:
    experiment: Experiment
    size: float
    crossing: Crossing | None
    policy: Policy  # the run's own, if fp32 does not have the leak


class Study:
    def __init__(self, subject: Subject, replayer: Replayer, moment: Moment) -> None:
        self.replayer, self.promises, self._rerun = replayer, subject.promises, subject.rerun
        self._moment = _awake(
            moment, {name for name, w in subject.parallel.parameters.items() if w.requires_grad}
        )
        self._part = next(
            part for part in subject.rerun.parts(moment.batch, len(moment.ranks)) if part.share
        ).batch
        tensors = self._rerun.tensors(self._part).items()
        self.tensors, self._back = as_rows(
            {n: t.detach().cpu() for n, t in tensors if t.layout == torch.strided and not t.is_nested}
        )
        mode = replayer.policy.mode
        # A scale that values share joins them by design. A quantised trial's twin looks in 16 bits for it.
        self.policy = replayer.fp32 if mode.compute == "float32" or mode.quantised else replayer.policy
        self._known: dict[Any, Any] = {}
        self._unchanged: dict[int, Seen] = {}
        self._results: list[tuple[Changes, Policy, bool, Seen]] = []

    def once(self, work: Callable[["Study"], T]) -> T:
        """For what several probes need."""
        if work not in self._known:
            self._known[work] = work(self)
        return self._known[work]

    @cached_property
    def first(self) -> Seen:
        """In fp32, where no gradient underflows."""
        self._unchanged[id(self.replayer.fp32)] = seen = self.run({}, self.replayer.fp32, FirstPass())
        return seen

    def is_a_target(self, tensor: Tensor) -> bool:
        targets = (scored.targets.flatten() for scored in self.first.scored)
        return any(len(each) == tensor.numel() and bool((each == tensor.flatten()).all()) for each in targets)

    def run(self, changes: Changes, policy: Policy, observer: Pass) -> Seen:
        causal = self.tensors.get(str(self.promises.get(Mistake.FUTURE)))
        observer.promised_shape = () if causal is None else tuple(causal.shape[:2])
        changes = {
            name: self._back[name](new) if name in self._back else new for name, new in changes.items()
        }
        parts = [Part(self._rerun.with_tensors(self._part, changes))]
        replayed = self.replayer.run(self._moment, policy, observer, split=False, parts=parts)
        if isinstance(replayed.error, MemoryError):
            raise replayed.error
        observer.seen.error = replayed.error and replayed.error.with_traceback(None)
        return observer.seen

    def unchanged(self, policy: Policy) -> Seen:
        if id(policy) not in self._unchanged:
            is_fp32 = policy is self.replayer.fp32
            self._unchanged[id(policy)] = self.first if is_fp32 else self.run({}, policy, Pass())
        return self._unchanged[id(policy)]

    def see(self, changes: Changes, policy: Policy | None = None, evaluating: bool = False) -> Seen:
        """The latest few are kept, as one result may answer several questions."""
        policy = policy or self.policy
        for known, its_policy, evaluated, seen in self._results:
            if known is changes and its_policy is policy and evaluated == evaluating:
                return seen
        seen = self.run(changes, policy, Pass(evaluating))
        self._results = [*self._results[-5:], (changes, policy, evaluating, seen)]
        return seen

    def pair(self, experiment: Experiment, policy: Policy) -> tuple[Seen, Seen]:
        """A loss may fail on a changed batch, once the model has given its outputs."""
        resized = experiment.start is not None
        then = (
            self.unchanged(policy) if experiment.start is None else self.see(experiment.start, policy, True)
        )
        now = self.see(experiment.changes, policy, resized)
        is_alike = len(now.outputs) == len(then.outputs) and (now.outputs or now.scored)
        if (error := now.error or then.error) and not (resized and is_alike):
            raise Unclear(f"On a changed batch the step raises {type(error).__name__}: {error}"[:200])
        return then, now

    def leak_in(self, experiments: Iterable[Experiment]) -> Leak | None:
        """The run's own precision is tried first: what is exactly clean there is so in fp32."""
        fp32 = self.replayer.fp32
        for experiment in experiments:
            resized = experiment.start is not None
            policy = fp32 if resized or self.unchanged(self.policy).error else self.policy
            then, now = self.pair(experiment, policy)
            size = experiment.effect(then, now)
            if size <= (thresholds.LEAK_WHEN_RESIZED if resized else thresholds.LEAK):
                continue
            if policy is not fp32:
                if (exact := experiment.effect(*self.pair(experiment, fp32))) > thresholds.LEAK:
                    size, policy = exact, fp32
                elif then.shapes != now.shapes:  # products of other sizes round otherwise
                    continue
            return self._located(experiment, size, policy)
        return None

    def _located(self, experiment: Experiment, size: float, policy: Policy) -> Leak:
        resized = experiment.start is not None
        earlier = Traced(resized)
        again = self.run(experiment.start or {}, policy, earlier)
        if not resized and experiment.effect(self.unchanged(policy), again) > size / 10:
            raise Unclear("Two passes over the same batch differ, so a leak cannot be told from noise.")
        later = Traced(resized, earlier, experiment.spoils)
        self.run(experiment.changes, policy, later)
        return Leak(experiment, size, later.crossing(), policy)


def _awake(moment: Moment, trained: set[str]) -> Moment:
    """A weight that starts at zero, as a gate or a bias does, would hide a leak until it has moved."""
    generator, weights = torch.Generator().manual_seed(0), dict(moment.weights)
    for name in (name for name in weights if name in trained):
        if floats_in(weights[name]) and not weights[name].any():
            noise = torch.randn(weights[name].shape, generator=generator, device="cpu")
            weights[name] = (thresholds.AWAKE_SIZE * noise).to(weights[name])
    return replace(moment, weights=weights)
