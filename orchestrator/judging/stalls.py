"""Faults in which rounding keeps a tensor from moving: weights, the optimizer's moments, or buffers."""

from statistics import fmean

from ..workers.schema import thresholds
from ..workers.schema.modes import MODES
from ..workers.schema.records import BUFFER, Fault, Measurements, Movement, UpdateCheck
from ..workers.schema.spec import Spec
from ..workers.schema.vocabulary import Kind, Phase


def carries(run: Measurements) -> bool:
    return run.rehearsal is not None and run.rehearsal.carries


def losses_of_updates(run: Measurements | None) -> list[UpdateCheck]:
    """Empty for an optimizer that carries its rounding error: a weight that stood still lost nothing."""
    return [] if run is None or carries(run) else run.update_checks


def least_lost(run: Measurements | None) -> UpdateCheck | None:
    """What even the best probe lost is not due to a warm-up or a decay, whose updates are tiny on purpose."""
    return min(losses_of_updates(run), key=lambda check: check.lost, default=None)


def mean_lost(run: Measurements | None) -> float:
    return fmean([check.lost for check in losses_of_updates(run)] or [0.0])


def of_update(check: UpdateCheck) -> Fault:
    message = f"{check.lost:.0%} of the updates were too small to change their weights."
    return Fault(Kind.STALLED, check.worst_module, "step", Phase.OPTIMIZER, check.step, "", message)


def of_whole_run(measured: Measurements, twin: Measurements, parted: int) -> Fault | None:
    if mean_lost(measured) <= mean_lost(twin) + thresholds.NOTABLY_LOST_SHARE:
        return None
    then = min(measured.update_checks, key=lambda check: abs(check.step - parted))
    message = (
        f"At step {then.step:,}, {then.lost:.0%} of the updates were too small to change their weights, and "
        f"over the whole run {mean_lost(measured):.0%}."
    )
    return Fault(Kind.STALLED, then.worst_module, "step", Phase.OPTIMIZER, parted, "", message)


def of_a_part(measured: Measurements, twin: Measurements, parted: int) -> Fault | None:
    """One module's weights, or one of the optimizer's moments."""
    own, theirs = least_lost(measured), least_lost(twin)
    if own and own.worst_lost > thresholds.MOSTLY_LOST_SHARE + (theirs.worst_lost if theirs else 0.0):
        message = f"{own.worst_lost:.0%} of this module's updates were too small to change its weights."
        return Fault(Kind.STALLED, own.worst_module, "step", Phase.OPTIMIZER, parted, "", message)
    rehearsal = measured.rehearsal
    if rehearsal and rehearsal.stuck_decay * len(measured.losses) >= 1:
        message = f"In 16 bits the optimizer's {rehearsal.stuck_state} cannot decay."
        return Fault(Kind.STALLED, "", "step", Phase.OPTIMIZER, parted, "", message)
    return None


def stuck_tensors(spec: Spec, measured: Measurements, twin: Measurements, below: float) -> dict[str, float]:
    """Buffers and frozen weights that move in the twin, with the share of that which they move here."""
    mode = MODES[spec.precision]
    if mode.weights == "float32" and not spec.frozen_dtype:
        if mode.quantised or not mode.autocast:
            return {}
        below *= thresholds.UNDER_AUTOCAST_SHARE  # only a buffer that is rebound can be 16-bit here
    if measured.movements is None or twin.movements is None:
        return {}
    if len(measured.losses) != len(twin.losses):
        return {}
    # An average of the weights is behind both by the steps that were skipped, and by the weights' own lag.
    least = below * fmean(measured.applied) ** 2
    shares = {
        name: _distance(measured.movements.get(name)) / _distance(movement)
        for name, movement in twin.movements.items()
        if _keeps_moving(movement)
    }
    return {name: share for name, share in shares.items() if share < least}


def of_untrained_tensors(
    spec: Spec, measured: Measurements, twin: Measurements, below: float
) -> Fault | None:
    stuck = stuck_tensors(spec, measured, twin, below)
    if not stuck or twin.movements is None:
        return None
    name = min(stuck, key=stuck.__getitem__)
    message = f"{name} moved {stuck[name]:.0%} as far as in fp32: its updates are too small for 16 bits."
    if len(stuck) > 1:
        message += f" In all, {len(stuck)} tensors that no gradient trains are stuck so."
    phase = Phase.FORWARD if twin.movements[name].is_buffer else Phase.OPTIMIZER
    return Fault(
        Kind.STALLED, name.rpartition(".")[0], BUFFER, phase, len(measured.losses) - 1, "", message, name
    )


def _distance(movement: Movement | None) -> float:
    return movement.distances.values[-1] if movement else 0.0


def _keeps_moving(movement: Movement) -> bool:
    """One that has settled next to its start, as a running mean can, is right in 16 bits too."""
    series, distance = movement.distances, _distance(movement)
    earlier = [
        value for done, value in zip(series.steps, series.values, strict=True) if 2 * done <= series.steps[-1]
    ]
    still_moving = distance >= thresholds.STILL_MOVING * (earlier[-1] if earlier else 0.0)
    if series.steps[0] > 1:  # one that a forward pass made may only hold the latest value, which scatters
        still_moving &= len(series.values) >= thresholds.STEADY_POINTS and series.values == sorted(
            series.values
        )
    return distance > thresholds.FAR_MOVEMENT or (still_moving and distance > thresholds.LEAST_MOVEMENT)
