"""Which step of a run another goes on from, and what shows a loss where the first run ended there."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from operator import attrgetter

from ...workers.schema import fingerprints as limits
from ...workers.schema.fingerprints import Mark
from .differences import Aspect, Difference, module_of
from .runs import Run, apart

_IN_A_ROW = 3  # steps that must come again, as one may by chance
_FAR_FROM_THE_START = 10  # times the distance to the step that it is taken for
_SMOOTH = 3  # times the rate's last change


def resumed_mark(earlier: Run, later: Run) -> Mark | None:
    """The step of `earlier` with the weights that `later` starts from, unless that is its first too."""
    start, target = earlier.steps.get(0), later.steps.get(0)
    if start is None or target is None or start.weights == target.weights:
        return None
    marks = ({int(earlier.end.step): earlier.end} if earlier.end else {}) | earlier.steps

    def distance(one: Mark, other: Mark = target) -> float:
        return math.dist(one.weights, other.weights)

    def unlikeness(mark: Mark) -> tuple[float, ...]:
        """Steps that made no update have the same weights."""
        is_a_checkpoint = mark.saved or mark is earlier.end
        return distance(mark), mark.batch != target.batch, not is_a_checkpoint, mark.scale != target.scale

    marks = {step: mark for step, mark in marks.items() if math.isfinite(distance(mark))}
    for place, value in enumerate(target.weights):  # one is enough, as others may not have been loaded
        same = [mark for mark in marks.values() if mark.weights[place] == value != start.weights[place]]
        if len({mark.weights for mark in same}) == 1 or any(mark.weights == target.weights for mark in same):
            return min(same, key=unlikeness)
    nearest = min(marks.values(), key=unlikeness, default=start)
    beside = [marks[step] for step in (int(nearest.step) - 1, int(nearest.step) + 1) if step in marks]
    stride = min(filter(None, (distance(mark, nearest) for mark in beside)), default=0.0)
    is_near = distance(nearest) < min(limits.NEAR_A_STEP * stride, distance(start) / _FAR_FROM_THE_START)
    return nearest if is_near else None


def as_at_the_start(earlier: Run, later: Run, step: int, aspect: Aspect) -> Difference | None:
    """A weight or a buffer that had moved by that step, and is as it was built again."""
    built, loaded = earlier.sizes(0, aspect.what), later.sizes(0, aspect.what)
    seen = [earlier.sizes(each, aspect.what) for each in earlier.sketches if 0 < each <= step]
    for name, size in loaded.items() if seen else ():
        if size == built.get(name) != seen[-1].get(name, size):
            return Difference(aspect, f"{name} is as it was before the first step.", module_of(name))
    return None


def started_again(earlier: Run, later: Run, step: int, unseen: list[str]) -> Iterator[Difference]:
    """For a run that ended before that step. Adds to `unseen` what only a whole run could tell."""
    last, first = earlier.steps[max(earlier.steps)], later.steps[0]
    whole_run = "Compare it with a run that was not stopped."
    again, period = _comes_again(earlier, later, step, "batch")
    if again is not None:
        message = f"It trains again on the batches of step {earlier.marks.first_step + again:,} and on."
        in_doubt = again == 0 and not period and max(later.steps) < step
        if in_doubt:
            message += f" That is right only if the data is {step:,} batches in a fixed order."
        yield Difference(Aspect.BATCH, message, in_doubt=in_doubt)
    elif not period:
        unseen.append(f"Its batches are new, but may not be the next ones. {whole_run}")
    if first.random and first.random != last.random_after:
        again, period = _comes_again(earlier, later, step, "random")
        if again is not None:
            numbers = f"the random numbers of step {earlier.marks.first_step + again:,} again"
            yield Difference(Aspect.RANDOM, f"It draws {numbers}, as for dropout.")
        elif not period:
            unseen.append(f"Its random numbers are new, but may not be the next ones. {whole_run}")
    yield from filter(None, (_scale_again(earlier, last, first), schedule_again(earlier, later)))


def _comes_again(earlier: Run, later: Run, step: int, field: str) -> tuple[int | None, int]:
    """The step whose values `later` repeats out of turn, if any; and after how many steps they recur."""
    value = attrgetter(field)
    period = 0
    for run in (earlier, later):
        steps_of = defaultdict(list)
        for number, mark in run.steps.items():
            steps_of[value(mark)].append(number)
        period = math.gcd(period, *(b - a for steps in steps_of.values() for a, b in pairwise(steps)))

    def is_repeated(start: int) -> bool:
        pairs = ((earlier.steps.get(start + more), later.steps.get(more)) for more in range(_IN_A_ROW))
        return all(value(one) == value(other) for one, other in pairs if one and other)

    starts = list(filter(is_repeated, earlier.steps))
    is_in_turn = period and any((step - start) % period == 0 for start in starts)
    return (starts[0] if starts and not is_in_turn else None), period


def _scale_again(earlier: Run, last: Mark, first: Mark) -> Difference | None:
    scales = [mark.scale for mark in earlier.steps.values()]
    if not math.isfinite(last.grad_norm):
        follows = first.scale < last.scale
    else:
        has_grown = any(after > before for before, after in pairwise(scales))
        may_grow = has_grown or first.scale != scales[0]
        follows = first.scale == last.scale or (may_grow and first.scale == 2 * last.scale)
    if follows or not (first.scale and last.scale):
        return None
    return Difference(Aspect.SCALE, f"The loss scale was {last.scale:,.6g}, and is now {first.scale:,.6g}.")


def schedule_again(earlier: Run, later: Run) -> Difference | None:
    """By the scheduler's own count, and else by rates that are those of the first steps again."""
    marks, first = list(earlier.steps.values()), later.steps[0]
    start, last, end = marks[0], marks[-1], earlier.end or marks[-1]
    if first.schedule >= 0 and end.schedule >= 0:
        if first.schedule <= start.schedule < last.schedule:
            counts = f"{end.schedule:,.0f} steps, and now counts from {first.schedule:,.0f}"
            return Difference(Aspect.RATE, f"The scheduler had taken {counts}.")
        return None
    # The first step may still have the rate that came with the optimizer's state.
    pairs = [(earlier.steps.get(step), later.steps.get(step)) for step in range(1, 1 + _IN_A_ROW)]
    if not all(one and other and apart(one.rate, other.rate) <= limits.SAME_RATE for one, other in pairs):
        return None
    rate = later.steps[1].rate
    is_smooth = abs(rate - last.rate) <= _SMOOTH * abs(last.rate - marks[-2].rate)
    is_a_cycle = end.rate == start.rate or any(
        one.rate == last.rate and other.rate == rate for one, other in zip(marks, marks[2:], strict=False)
    )
    if is_smooth or is_a_cycle:
        return None
    message = f"The rate had come to {last.rate:.4g}, and is now that of the first steps, {rate:.4g}."
    return Difference(Aspect.RATE, message)
