"""Goes through the steps that two runs share, up to the first difference that is no rounding."""

from collections.abc import Iterator
from dataclasses import replace

from ...workers.schema import fingerprints as limits
from ...workers.schema.fingerprints import Mark
from ..result import Result
from . import resumes, states
from .differences import Aspect, Difference, Parting
from .passes import Passes
from .runs import Rounding, Run

_ORDER = list(Aspect)
_LOADED = (Aspect.WEIGHTS, Aspect.BUFFERS, Aspect.MOMENTS)  # whose loss shows at once
_OF_THE_LOOP = (Aspect.BATCH, Aspect.RATE, Aspect.RANDOM)  # which other weights leave as they are


def parting_of(old: Result, new: Result) -> Parting:
    """Steps are counted as in the run that began first."""
    runs = {"old": Run(old), "new": Run(new)}
    if lacking := [side.upper() for side, run in runs.items() if not run.steps]:
        why = "an earlier release stored the run, or no step of it ended"
        return Parting(unseen=[f"There are no fingerprints in {' and '.join(lacking)}: {why}."])
    for side, earlier, later in (("new", runs["old"], runs["new"]), ("old", runs["new"], runs["old"])):
        if later.watched and (mark := resumes.resumed_mark(earlier, later)):
            return _resumed(earlier, later, mark, side)
    parting = _Walk(runs["old"], runs["new"], 0).parting()
    if (start := max(min(run.steps) for run in runs.values())) > 0:
        parting.unseen.append(f"There are no fingerprints before step {start:,}, where a checkpoint resumed.")
    return _counted_from(runs["old"].marks.first_step, parting)


def _resumed(earlier: Run, later: Run, mark: Mark, side: str) -> Parting:
    step, walk = int(mark.step), _Walk(earlier, later, int(mark.step))
    if mark is earlier.end:
        parting, first = Parting(steps=1), later.steps[0]
        found = [
            *walk.in_the_state(mark, first),
            *resumes.started_again(earlier, later, step, parting.unseen),
        ]
        if mark.settings == earlier.steps[0].settings:  # and so follow no schedule
            found += filter(None, [states.in_settings(earlier, later, mark, first)])
        parting.differences = [replace(each, step=step) for each in found]
        parting.rounding_from = step if walk.rounding else None
    else:
        parting = walk.parting()
        goes_further = step + max(later.steps) > max(earlier.steps)
        if goes_further and mark.schedule > later.steps[0].schedule >= 0:
            lost = resumes.schedule_again(earlier, later)
            parting.differences += [replace(lost, step=step)] if lost else []
    firsts: dict[Aspect, Difference] = {}
    for found_one in sorted(parting.differences, key=lambda each: (each.step, _ORDER.index(each.aspect))):
        firsts.setdefault(found_one.aspect, found_one)
    parting.differences = [_as_a_loss(each, step) for each in firsts.values()]
    parting.resumed, parting.resumed_at, parting.shift = side, step + earlier.marks.first_step, step
    return _counted_from(earlier.marks.first_step, parting)


def _as_a_loss(found: Difference, resumed_at: int) -> Difference:
    aspect = found.aspect
    if not aspect.lost or (aspect in _LOADED and found.step > resumed_at):
        return found
    return replace(found, message=f"The checkpoint lost {aspect.lost}. {found.message} {aspect.cure}")


def _counted_from(first: int, parting: Parting) -> Parting:
    parting.first_step = first
    parting.differences = [replace(each, step=first + each.step) for each in parting.differences]
    parting.rounding_from = None if parting.rounding_from is None else first + parting.rounding_from
    return parting


class _Walk:
    def __init__(self, old: Run, new: Run, shift: int) -> None:
        self._old, self._new, self._shift = old, new, shift
        self._limits = Rounding.between(old, new)
        self._pairs = [
            (old.steps[s + shift], mark) for s, mark in new.steps.items() if s + shift in old.steps
        ]
        self._is_first = True
        # A trial's rank has the whole batch, and a user's only its own part.
        self._marks_tell_batches = self._limits.same_ranks or not (old.watched or new.watched)
        self._idle: set[Aspect] = set()  # it has differed to no effect, so its fingerprint says nothing
        self.rounding = 0.0  # the largest error so far. Once there is one, it is in the weights, and grows

    def parting(self) -> Parting:
        parting, before = Parting(), None
        for index, (one, other) in enumerate(self._pairs):
            step, after_a_gap = int(one.step), before is not None and one.step > before + 1
            is_tipped = one.scale and other.scale and (one.scale, one.updates) != (other.scale, other.updates)
            if is_tipped and self.rounding and not self._is_first:
                break  # rounding has made one loss scaler skip, and the runs are out of step
            found = self._in_a_step(one, other, after_a_gap)
            parting.steps, self._is_first = index + 1, False
            if found:
                gap = (
                    f" No step after {before:,.0f} was kept, so it may have begun sooner."
                    if after_a_gap
                    else ""
                )
                parting.differences = [replace(each, step=step, message=each.message + gap) for each in found]
                parting.differences += self._later_losses(index + 1) if self._shift else []
                break
            if self.rounding and parting.rounding_from is None:
                parting.rounding_from = step
            before = one.step
        if not self._pairs:
            parting.unseen.append("The runs have no fingerprints of the same step.")
        return parting

    def _in_a_step(self, one: Mark, other: Mark, after_a_gap: bool) -> list[Difference]:
        state = list(self.in_the_state(one, other))
        passes = Passes(self._old, self._new, one, other)
        if not self.rounding or (self._is_first and not self._shift):
            computed = passes.difference(self._limits.passes)
        elif not after_a_gap and passes.loss > max(limits.GROSS, limits.GROSS_GROWTH * self.rounding):
            computed = passes.in_a_module(limits.GROSS / limits.GROWTH, True) or passes.in_the_loss()
        else:
            computed = None
        is_telling = self._limits.same_arithmetic or not self._is_first
        has_effect = computed or (is_telling and max(passes.loss, passes.norm) > limits.SAME_LOSS)
        found = state
        for each in self._in_the_loop(one, other):
            if has_effect or each.aspect not in (Aspect.BATCH, Aspect.RANDOM):
                found.append(each)
            else:
                self._idle.add(each.aspect)
        causes = {Aspect.WEIGHTS, Aspect.BATCH, Aspect.BUFFERS, Aspect.RANDOM} & {
            each.aspect for each in found
        }
        found += [computed] if computed and not causes else []
        self.rounding = max(self.rounding, passes.largest_error)
        aspects = {each.aspect for each in found}
        effects = set[Aspect]()
        if Aspect.RATE in aspects and not (self._is_first and not self._shift):
            effects.add(Aspect.SETTINGS)  # a schedule may set the momentum too
        if not self._is_first and (aspects & {Aspect.MOMENTS, Aspect.SETTINGS}):
            effects.add(Aspect.WEIGHTS)
        if after_a_gap and aspects.intersection(_OF_THE_LOOP):
            effects |= set(Aspect).difference(_OF_THE_LOOP)
        found = [each for each in found if each.aspect not in effects]
        return sorted(found, key=lambda each: _ORDER.index(each.aspect))

    def in_the_state(self, one: Mark, other: Mark) -> Iterator[Difference]:
        old, new, is_first = self._old, self._new, self._is_first
        error = states.sampled_error(one, other)
        is_a_resume = is_first and self._shift > 0
        if is_a_resume and not any(
            a == b != c for a, b, c in zip(one.weights, other.weights, old.steps[0].weights, strict=True)
        ):
            self.rounding = error  # the runs had drifted apart before
        exact = not self.rounding
        for aspect in (Aspect.WEIGHTS, Aspect.BUFFERS):
            found = None
            if exact and aspect not in self._idle:
                tolerance = self._limits.weights
                if is_first and old.spec.precision == new.spec.precision:
                    tolerance = limits.LEAST_ROUNDING
                found = states.in_tensors(old, new, one, other, tolerance, aspect)
            # A buffer may well be back at its first value, as a count within the epoch is.
            all_agree = exact and aspect is Aspect.BUFFERS and one.buffer_count < limits.SAMPLED_BUFFERS
            if is_a_resume and (not found.module if found else not all_agree):
                found = resumes.as_at_the_start(old, new, self._shift, aspect) or found
            yield from filter(None, [found])
        if is_first and exact and error > self._limits.weights:  # other samples of the same weights
            self._idle.add(Aspect.WEIGHTS)
        elif Aspect.WEIGHTS not in self._idle:
            self.rounding = max(self.rounding, error)
        if is_a_resume or (exact and Aspect.WEIGHTS not in self._idle):
            yield from states.in_the_optimizer(one, other, self._limits, exact)
        yield from filter(None, [states.in_the_scale(one, other)])

    def _in_the_loop(self, one: Mark, other: Mark) -> Iterator[Difference]:
        old, new = self._old, self._new
        sketches = old.sketches.get(int(one.step)), new.sketches.get(int(other.step))
        batch_differs = one.batch != other.batch
        if sketches[0] and sketches[1]:
            is_the_same = sketches[0].batch == sketches[1].batch
            self._marks_tell_batches &= not (is_the_same and batch_differs)
            batch_differs = not is_the_same
        elif not self._marks_tell_batches:
            batch_differs = False
        rate = states.in_the_rate(one, other)
        found = [
            Difference(Aspect.BATCH, "The batches hold other data.") if batch_differs else None,
            rate or (states.in_the_least_rate(one, other) if old.watched == new.watched else None),
            states.in_settings(old, new, one, other),
            Difference(Aspect.RANDOM, "The passes draw other random numbers, as for dropout.")
            if one.random != other.random and one.random and other.random
            else None,
        ]
        return (each for each in found if each and each.aspect not in self._idle)

    def _later_losses(self, start: int) -> Iterator[Difference]:
        """A checkpoint may have lost several things, of which some show only later."""
        for one, other in self._pairs[start:]:
            for found in self._in_the_loop(one, other):
                if found.aspect in _OF_THE_LOOP and one.updates - other.updates in (0, self._lost_updates):
                    yield replace(found, step=int(one.step))

    @property
    def _lost_updates(self) -> float:
        """A rate may go by the updates, of which a scaler skips others once the runs have parted."""
        return self._pairs[0][0].updates - self._pairs[0][1].updates
