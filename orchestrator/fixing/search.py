"""The search for one trial's fix. It yields the work it needs, so that several can share a cluster."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..config.specs import twin_of
from ..definitions import Trial
from ..errors import MachineryError
from ..judging import curves
from ..judging.results import Result
from ..judging.verdicts import FAILURES
from ..workers.schema import thresholds
from ..workers.schema.messages import Failure, Remedy, SearchRequest
from ..workers.schema.spec import Spec
from ..workers.schema.vocabulary import Kind, Phase, Verdict
from . import remedies
from .remedies import Changes


@dataclass(frozen=True)
class ModuleSearch:
    spec: Spec
    request: SearchRequest
    meanwhile: list[Trial]  # to train beside it, as the proof of any fix will need them


T = TypeVar("T")
# A list of trials is answered with their results and their twins', and a search with its reply.
Asking = Generator[list[Trial] | ModuleSearch, Any, T]

_MOST_TRAININGS = 24  # for each start
_PAST_THE_FORECAST, _LONGEST_EXTENSION = 1.5, 10  # times the step predicted, and times the steps run
_SEEDS_TRIED = 3  # where fp32 itself fails on a new one


@dataclass(frozen=True)
class Cure:
    changes: Changes
    result: Result  # on the trial's own seed
    seeds: list[int]
    verified: bool


class Search:
    def __init__(self, trial: Trial, first_new_seed: int) -> None:
        self.tried: list[str] = []
        self.errors: list[str] = []
        self.baseline: Result | None = None
        self._trial, self._new_seed = trial, first_new_seed
        self._seen = [trial.spec.seed]  # the seeds that have shaped the fix
        self._twin: Result | None = None
        self._unverified: Cure | None = None
        self._doubtful: set[tuple[str, str | None]] = set()  # parts of the fix that later parts may cover
        self._budget = _MOST_TRAININGS

    def run(self) -> Asking[Cure | None]:
        # Stored already, unless the recipe, its data or the machine has changed since the sweep.
        ((self.baseline, self._twin),) = yield [remedies.changed(self._trial, {}, self._seen[0])]
        assert self.baseline
        if not self.baseline.needs_fix or remedies.beyond_precision(self.baseline):
            return None
        yield from self._reach_the_forecast(self.baseline)
        cure = yield from self._improve({}, self.baseline)
        for start in () if cure else remedies.fresh_starts(self.baseline):
            self._budget, self._doubtful = _MOST_TRAININGS // 3, set()
            if cure := (yield from self._try(start, None)):
                break
        return (yield from self._pruned(cure)) if cure else self._unverified

    def _reach_the_forecast(self, baseline: Result) -> Asking[None]:
        """Only an overflow that has happened can be replayed. So one that is near is trained up to."""
        outlook = baseline.outlook
        if not (outlook and outlook.kind == Kind.OVERFLOW and outlook.step):
            return
        steps = round(outlook.step * _PAST_THE_FORECAST)
        if steps <= _LONGEST_EXTENSION * baseline.measured.step_count:
            longer = remedies.changed(self._trial, {"train.steps": steps}, self._seen[0])
            ((result, twin),) = yield [longer]
            if result.verdict in FAILURES:
                self._trial, self.baseline, self._twin = longer, result, twin

    def _improve(self, changes: Changes, failed: Result) -> Asking[Cure | None]:
        # An eps that is still too small wrecks the weights; the overflow that follows is no module's fault.
        if "train.eps" in changes and failed.judgement.fault and any(failed.measured.applied):
            for eps in remedies.larger_eps(failed)[:1]:
                if cure := (yield from self._try(changes | eps, None)):
                    return cure
        for part in remedies.small_parts(failed, self._twin):
            if cure := (yield from self._try(self._adding(changes, part), failed)):
                return cure
        for key in remedies.module_keys(failed.judgement.fault):
            modules = yield from self._modules(key, failed)
            if not modules:
                continue
            if cure := (yield from self._try(self._adding(changes, {key: modules}), failed, likely=True)):
                return cure
        for setting in remedies.settings_for(failed):
            if cure := (yield from self._try(self._adding(changes, setting), failed)):
                return cure
        return None

    def _adding(self, changes: Changes, more: Changes) -> Changes:
        for key, value in changes.items():
            if isinstance(value, list):
                self._doubtful |= {
                    (key, name) for name in value if name not in getattr(self._trial.spec, key)
                }
            else:
                self._doubtful.add((key, None))
        return changes | more

    def _modules(self, key: str, failed: Result) -> Asking[list[str] | None]:
        spec, fault = failed.trial.spec, failed.judgement.fault
        assert fault
        was_skipped = fault.step < len(failed.measured.applied) and not failed.measured.applied[fault.step]
        request = SearchRequest(fault.step, key, collapsed=fault.phase == Phase.BACKWARD and was_skipped)
        # It trains up to the step under its own wrap, without which it may not fit.
        train = replace(spec.train, compile=False, validate_every=None)
        new_twin = twin_of(remedies.changed(failed.trial, {}, self._new_seed))
        reply = yield ModuleSearch(replace(spec, train=train), request, [new_twin] if new_twin else [])
        if isinstance(reply, Remedy) and reply.modules:
            return reply.modules
        # A search that did not end must not pass for one that found no module.
        if isinstance(reply, Failure) and not reply.out_of_memory:
            raise MachineryError(f"The search for the modules of {self._trial.id} failed: {reply.reason}")
        # Unwrapped, the step may not fail, or not fit.
        worth_a_guess = spec.is_wrapped or isinstance(reply, Failure)
        is_new = fault.module and fault.module not in getattr(spec, key)
        return [*getattr(spec, key), fault.module] if worth_a_guess and is_new else None

    def _try(self, changes: Changes, before: Result | None, likely: bool = False) -> Asking[Cure | None]:
        """A `likely` cure is trained on the new seed at once, beside the seen ones."""
        if self._budget <= 0:
            return None
        self._budget -= 1
        if likely:
            yield [remedies.changed(self._trial, changes, seed) for seed in (*self._seen, self._new_seed)]
        outcome = yield from self._proved(changes)
        if isinstance(outcome, Cure):
            return outcome
        self.tried.append(remedies.in_words(changes, self._trial.spec.precision))
        if outcome is not None and outcome.verdict == Verdict.ERROR:
            self.errors.append(outcome.judgement.reason)
        worth_going_on = outcome and (outcome.needs_fix or remedies.never_settled(outcome))
        if outcome and worth_going_on and (before is None or _moved_on(before, outcome)):
            return (yield from self._improve(changes, outcome))
        return None

    def _failure(self, changes: Changes) -> Asking[tuple[Result, Result | None]]:
        """The result on the trial's own seed, and the first on any seen seed that is not stable."""
        pairs = yield [remedies.changed(self._trial, changes, seed) for seed in self._seen]
        return pairs[0][0], next((result for result, _ in pairs if not result.holds), None)

    def _proved(self, changes: Changes) -> Asking[Cure | Result | None]:
        own, failure = yield from self._failure(changes)
        if failure or self._slowed_by_eps(changes, own) or _is_fp32_in_disguise(own):
            return failure
        self._unverified = self._unverified or Cure(changes, own, list(self._seen), verified=False)
        for _ in range(_SEEDS_TRIED):
            ((result, _),) = yield [remedies.changed(self._trial, changes, self._new_seed)]
            if result.holds:
                return Cure(changes, own, [*self._seen, self._new_seed], verified=True)
            self._new_seed += 1
            if result.needs_fix or remedies.never_settled(result):
                self._seen.append(result.trial.spec.seed)
            if result.verdict != Verdict.INCONCLUSIVE or remedies.never_settled(result):
                return result
        return None

    def _slowed_by_eps(self, changes: Changes, result: Result) -> bool:
        """Its new twin has the larger eps too, so only the old one can show what that costs."""
        gap = (
            curves.gap(result.measured, self._twin.measured, ())
            if self._twin and "train.eps" in changes
            else None
        )
        return gap is not None and gap.value > thresholds.EPS_SLACK * gap.floor

    def _pruned(self, cure: Cure) -> Asking[Cure]:
        """A replay keeps its own step's modules minimal. What an earlier step needed is tried without."""
        for key, name in sorted(self._doubtful, key=str):
            if key not in cure.changes or key in ("precision", "wrap.reduce_dtype"):
                continue
            fewer = {other: value for other, value in cure.changes.items() if other != key}
            if name is not None:
                if name not in cure.changes[key]:
                    continue
                rest = [other for other in cure.changes[key] if other != name]
                fewer = cure.changes | {key: rest} if rest else fewer
            if fewer and isinstance(smaller := (yield from self._proved(fewer)), Cure):
                cure = smaller
        return cure


def _is_fp32_in_disguise(result: Result) -> bool:
    """An fp32 loss that never calls the model itself, only its parts, runs them outside autocast too."""
    spec = result.trial.spec
    return (
        spec.fp32_loss and spec.precision != "fp32" and result.measured.dtypes.get("compute") == ["float32"]
    )


def _moved_on(before: Result, after: Result) -> bool:
    """Whether a change cured one failure, and so uncovered the next."""

    def place(result: Result) -> tuple[Any, ...]:
        fault = remedies.trouble_of(result)
        where = (fault.kind, fault.phase, fault.module, fault.source, fault.tensor) if fault else ()
        return result.trial.spec.seed, *where

    def step(result: Result) -> int:
        fault = result.judgement.fault
        return fault.step if fault and fault.phase != Phase.OPTIMIZER else 0

    return place(before) != place(after) or step(after) > step(before) or remedies.never_settled(after)
