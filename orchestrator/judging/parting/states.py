"""How two steps differ in what they start from: weights, buffers and the optimizer."""

from collections.abc import Iterator

from ...workers.schema import fingerprints as limits
from ...workers.schema.fingerprints import Mark
from .differences import Aspect, Difference, by, module_of
from .runs import Rounding, Run, apart, errors


def sampled_error(one: Mark, other: Mark) -> float:
    size = max(one.weight_size, other.weight_size)
    return max(apart(*pair, size) for pair in zip(one.weights, other.weights, strict=True))


def in_tensors(
    old: Run, new: Run, one: Mark, other: Mark, tolerance: float, aspect: Aspect
) -> Difference | None:
    """In the weights or the buffers. A sketch names the tensor, and overrules a mark's few samples."""
    part, is_weights = aspect.what, aspect is Aspect.WEIGHTS
    found = errors(old.sizes(one.step, part), new.sizes(other.step, part), against_the_typical=True)
    if beyond := [name for name, error in found.items() if error > tolerance]:
        more = f", and so do {len(beyond) - 1:,} of the other {part}" if beyond[1:] else ""
        return Difference(aspect, f"{beyond[0]} differs {by(found[beyond[0]])}{more}.", module_of(beyond[0]))
    if is_weights and not found and (error := sampled_error(one, other)) > tolerance:
        return Difference(aspect, f"A sample of the weights differs {by(error)}.")
    is_sampled_alike = not is_weights and one.buffer_count == other.buffer_count
    if is_sampled_alike and apart(one.buffers, other.buffers) > tolerance:
        return Difference(aspect, "A sample of the buffers differs.")
    return None


def in_the_optimizer(one: Mark, other: Mark, rounding: Rounding, exact: bool) -> Iterator[Difference]:
    """Only if the steps before were `exact` do the values of its state mean anything."""
    if one.optimizers != other.optimizers or not rounding.same_ranks:
        return
    if bool(one.states) != bool(other.states):
        yield Difference(Aspect.MOMENTS, "The optimizer has a state in one run, and none in the other.")
    elif one.updates != other.updates and one.settings == other.settings:
        counts = f"{one.updates:,.0f} updates in one run, and {other.updates:,.0f} in the other"
        yield Difference(Aspect.MOMENTS, f"The optimizer has counted {counts}.")
    elif exact and abs(one.moments - other.moments) > max(limits.IN_MOMENTS, rounding.weights):
        yield Difference(Aspect.MOMENTS, "The optimizer's state has other values.")


def in_settings(old: Run, new: Run, one: Mark, other: Mark) -> Difference | None:
    if one.optimizers != other.optimizers:
        return None
    if one.step == other.step == 0 and old.marks.settings and new.marks.settings:
        names = [name for name in new.sizes(0, "backward") if name in old.sizes(0, "backward")]
        pairs = {
            name: [run.marks.settings[run.marks.group_of.get(name, 0)].split() for run in (old, new)]
            for name in names
        }
        if changed := [name for name, (was, now) in pairs.items() if was != now]:
            was, now = pairs[changed[0]]
            only = [" ".join(w for w in a if w not in b) or "none" for a, b in ((was, now), (now, was))]
            whose = "" if len(changed) == len(names) else changed[0]
            message = f"The optimizer's settings{whose and f' for {whose}'} differ: {' against '.join(only)}."
            return Difference(Aspect.SETTINGS, message, module_of(whose))
    if one.settings != other.settings:
        return Difference(Aspect.SETTINGS, "The optimizer's settings differ, such as its betas or its decay.")
    return None


def in_the_rate(one: Mark, other: Mark) -> Difference | None:
    if one.optimizers == other.optimizers and apart(one.rate, other.rate) > limits.SAME_RATE:
        return Difference(Aspect.RATE, f"The rate is {one.rate:.6g} against {other.rate:.6g}.")
    return None


def in_the_least_rate(one: Mark, other: Mark) -> Difference | None:
    if one.optimizers == other.optimizers and apart(one.least_rate, other.least_rate) > limits.SAME_RATE:
        rates = f"{one.least_rate:.6g} against {other.least_rate:.6g}"
        return Difference(Aspect.RATE, f"The lowest rate of any group is {rates}.")
    return None


def in_the_scale(one: Mark, other: Mark) -> Difference | None:
    if one.scale and other.scale and one.scale != other.scale:
        return Difference(Aspect.SCALE, f"The loss scale is {one.scale:,.6g} against {other.scale:,.6g}.")
    return None
