"""When one step's gradients count as wrong. The verdict and the search for a fix must agree on it."""

from . import thresholds
from .modes import Format
from .records import GradientCheck
from .vocabulary import Phase


def gradients_are_wrong(check: GradientCheck, limits: Format) -> bool:
    if check.error is None:
        return False
    if check.flushed_module is not None:
        return True
    if check.error <= thresholds.SENSITIVITIES * (check.sensitivity or 0.0):
        return False
    if check.error > limits.gradient_tolerance:
        return True
    # A wrong output that was traced to one op is evidence in itself, so less gradient error is needed.
    traced = check.precision_fault is not None and check.precision_fault.phase == Phase.FORWARD
    wrong_output = (check.output_error or 0.0) > limits.output_tolerance
    return traced and wrong_output and check.error > limits.gradient_tolerance * thresholds.TRACED_SHARE


def needs_other_batches(checks: list[GradientCheck], limits: Format) -> bool:
    """Whether the latest wrong check may be one ill-conditioned batch's, and too few have followed it."""
    recent = checks[1 - thresholds.BATCHES_TO_CONFIRM :]
    in_doubt = any(check.diffuse and gradients_are_wrong(check, limits) for check in recent)
    return in_doubt and (len(checks) == 1 or first_wrong(checks, limits) is None)


def first_wrong(checks: list[GradientCheck], limits: Format) -> GradientCheck | None:
    """An error that no one op explains counts only if most batches from there on have it too."""
    wrong = [gradients_are_wrong(check, limits) for check in checks]
    for index, check in enumerate(checks):
        following = wrong[index:][: thresholds.BATCHES_TO_CONFIRM]
        confirmed = len(checks) == 1 or sum(following) > thresholds.BATCHES_TO_CONFIRM / 2
        if wrong[index] and (confirmed or not check.diffuse):
            return check
    return None
