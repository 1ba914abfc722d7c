"""Replays a step op by op, beside the same step in fp32, and names the op that made the bad value."""

from dataclasses import dataclass, replace

import torch

from ..precision.islands import contains
from ..precision.policy import Policy
from ..runtime.tensors import HALF, floats_in, rounding_error
from ..schema import thresholds
from ..schema.records import Fault
from ..schema.vocabulary import Kind, Phase
from . import exceptions
from .moment import Moment
from .origins import FOREIGN, Origin, Site, amount, peak
from .reference import reference_for
from .replay import Replayer
from .ruined_inputs import ruined_input
from .tracing import Trace, TracedCall

_NEARBY = 8  # calls to look back for the cause of a wrong value


@dataclass(frozen=True)
class Located:
    fault: Fault
    suspects: list[str]  # modules whose values led to it, nearest first
    diffuse: bool = False  # the error grew over many ops, or came from a near tie
    raised: bool = False


def _finding(
    kind: Kind, site: Site, message: str, moment: Moment, trace: Trace, shown: TracedCall | None = None
) -> Located:
    """`shown` is the later call at which the fault came to light, whose module a cure may need too."""
    last = shown.site if shown else site
    nearby = trace.ancestors(last.call, _NEARBY) if last.call >= 0 else []
    suspects = list(dict.fromkeys([site.module, *(call.site.module for call in nearby)]))
    return Located(Fault(kind, site.module, site.op, site.phase, moment.step, site.source, message), suspects)


def _from_origin(origin: Origin, moment: Moment, trace: Trace, consequence: str = "") -> Located:
    subject = f"The gradient of {origin.site.op}" if origin.site.phase == Phase.BACKWARD else origin.site.op
    if origin.site.op == FOREIGN:
        subject = "A kernel outside torch, such as Triton's,"
    scaled = origin.site.phase == Phase.BACKWARD and moment.loss_scale != 1
    scale = f", at a loss scale of {moment.loss_scale:g}" if scaled else ""
    return _finding(
        origin.kind, origin.site, f"{subject} {origin.message}{scale}.{consequence}", moment, trace
    )


def loud_fault(replayer: Replayer, moment: Moment, policy: Policy, raises: bool = False) -> Located | None:
    """Why the step raises or goes non-finite; None if, unwrapped, it does neither.

    `raises` where the step is known to, which a loss that is not finite must then not hide.
    """
    trace = Trace(loud=True, to_the_end=raises)
    replayed = replayer.run(moment, policy, trace)
    if replayed.error is not None:
        return replace(_raised(replayed.error, replayer, moment, trace), raised=True)
    if replayed.sound:
        return None
    if fault := _nonfinite_input(replayer, moment, policy):
        return Located(fault, [""])
    if origin := trace.loss_origin or trace.gradient_origin:
        return _from_origin(origin, moment, trace)
    return _given_nonfinite(moment, trace)


def _nonfinite_input(replayer: Replayer, moment: Moment, policy: Policy) -> Fault | None:
    too_large = any(peak(tensor) > policy.mode.format.largest for tensor in floats_in(moment.batch))
    if not too_large or not reference_for(replayer, moment, policy)[1].sound:
        return None
    return ruined_input(replayer, moment, policy, lambda replayed: not replayed.sound)


def _given_nonfinite(moment: Moment, trace: Trace) -> Located:
    """No op made the value: it came in with the batch, a weight or a constant, perhaps by being cast."""
    call = next((c for c in trace.calls if c.values is not None and not c.values.isfinite().all()), None)
    site = call.site if call else Site(phase=trace.phase)
    if call and call.dtype is torch.float16:
        message = "An input, weight or buffer was infinite before any op ran; fp16 ends at 65,504."
        return _finding(Kind.OVERFLOW, site, message, moment, trace)
    return _finding(
        Kind.NONFINITE, site, "An input, weight or constant was not finite to begin with.", moment, trace
    )


def _raised(error: Exception, replayer: Replayer, moment: Moment, trace: Trace) -> Located:
    kind, message = exceptions.kind_of(error), exceptions.summary(error)
    if kind is None and trace.tracker.origins:  # such as a distribution that refuses a NaN
        return _from_origin(trace.tracker.origins[0], moment, trace, f" That led to {message}")
    names = {module: name for name, module in replayer.model.named_modules()}
    site = exceptions.raised_at(error, names, trace.phase)
    # Not such calls as put the grad mode back, while the error is on its way out.
    last = next((call for call in reversed(trace.calls) if call.dtype or not call.finished), None)
    if trace.phase == Phase.BACKWARD:
        site = trace.tracker.last_site or site
    elif last and not last.finished:
        site = last.site
        dtypes = {dtype for _, dtype in last.inputs}
        if kind != Kind.OVERFLOW and torch.float32 in dtypes and dtypes & set(HALF):
            kind = kind if kind == Kind.OUT_OF_MEMORY else Kind.DTYPE_MISMATCH
    if kind == Kind.OVERFLOW:
        message = f"A constant does not fit {replayer.policy.mode.format.label}: {message}"
    finding = _finding(kind or Kind.UNSUPPORTED_OP, site, message, moment, trace)
    # In backward the forward pass took its dtypes as they came, so the derivative itself is at fault.
    maker = (
        _first_in_fp32(trace, site) if (kind, site.phase) == (Kind.DTYPE_MISMATCH, Phase.FORWARD) else None
    )
    if maker is None:
        return finding
    made = f"The fp32 tensor comes from {maker.op} at {maker.source}"
    if contains(maker.module, site.module):
        return replace(finding, fault=replace(finding.fault, message=f"{message}. {made}."))
    # The value left the module that made it in the wrong dtype, so that module is at fault.
    met = f"It meets 16-bit values in {site.module or 'the model'}, at {site.source}"
    blamed = _finding(Kind.DTYPE_MISMATCH, maker, f"{made}. {met}: {message}", moment, trace)
    return replace(blamed, suspects=list(dict.fromkeys([maker.module, *finding.suspects])))


def _first_in_fp32(trace: Trace, site: Site) -> Site | None:
    found, index = None, site.call
    while index >= 0:
        index = next(
            (made for made, dtype in trace.calls[index].inputs if made >= 0 and dtype is torch.float32), -1
        )
        found = trace.calls[index].site if index >= 0 else found
    return found


def silent_fault(replayer: Replayer, moment: Moment, policy: Policy, reference: Policy) -> Located | None:
    """Where a step that stays finite first parts from fp32 by more than rounding explains."""
    trace, twin = Trace(), Trace(follow_origins=False)
    if replayer.run(moment, policy, trace).error or replayer.run(moment, reference, twin).error:
        return None
    expected = {call.key: call.values for call in twin.calls if call.values is not None}
    errors = [
        rounding_error(call.values, expected[call.key])
        if call.values is not None and call.key in expected
        else 0.0
        for call in trace.calls
    ]
    tolerance = policy.mode.format.output_tolerance
    flushed = [origin for origin in trace.tracker.underflows if origin.site.phase == Phase.BACKWARD]
    for call, error in zip(trace.calls, errors, strict=True):
        if error > tolerance and _reaches_a_module_output(call, trace, errors, tolerance):
            return _wrong_value(call, errors, moment, trace, expected)
    return _from_origin(flushed[0], moment, trace) if flushed else None


def _reaches_a_module_output(call: TracedCall, trace: Trace, errors: list[float], tolerance: float) -> bool:
    """A small difference of large numbers is always inexact. It matters only if the error lives on."""
    wrong = {call.site.call}
    for later in trace.calls[call.site.call + 1 :]:
        if wrong.intersection(later.parents):
            if (
                later.site.module != call.site.module
                and errors[later.site.call] > tolerance * thresholds.LIVES_ON_SHARE
            ):
                return True
            if later.values is None or errors[later.site.call] > tolerance * thresholds.LIVES_ON_SHARE:
                wrong.add(later.site.call)
    return not wrong.isdisjoint(range(len(trace.calls) - 2, len(trace.calls)))


def _wrong_value(
    call: TracedCall,
    errors: list[float],
    moment: Moment,
    trace: Trace,
    expected: dict[tuple[object, ...], torch.Tensor],
) -> Located:
    nearby, error = trace.ancestors(call.site.call, _NEARBY), errors[call.site.call]
    feeding = {earlier.site.call for earlier in nearby}
    consequence = f" Nothing became NaN, but {call.site.op} then differed from fp32 by {error:.0%}."
    for origin in (*trace.tracker.origins, *trace.tracker.underflows):
        if origin.site.phase == Phase.FORWARD and origin.site.call in feeding:
            return _from_origin(origin, moment, trace, consequence)
    for earlier in sorted(nearby, key=lambda c: c.site.call):
        exact = expected.get(earlier.key)
        if exact is None or earlier.values is None or earlier.values.shape != exact.shape:
            continue
        if torch.equal(exact, exact.round()) and exact.unique().numel() > earlier.values.unique().numel():
            message = (
                f"{earlier.site.op} rounded {exact.unique().numel():,} whole numbers "
                f"up to {amount(peak(exact))} together into {earlier.values.unique().numel():,}.{consequence}"
            )
            return _finding(Kind.DRIFT, earlier.site, message, moment, trace)
    sudden = error > thresholds.SUDDEN_ERROR * max((errors[parent] for parent in call.parents), default=0.0)
    indices = [c for c in trace.ancestors(call.site.call, 2) if c.dtype and not c.dtype.is_floating_point]
    choice = next((c for c in indices if any(errors[parent] for parent in c.parents)), None)
    loser = _lost_the_digits(choice or call, errors, trace, expected) if sudden else call
    message = f"Rounding changed the result: {call.site.op} differs from fp32 by {error:.0%}."
    if loser is not call and loser.values is not None:
        exact = expected[loser.key]
        how = "rounded" if loser.dtype in HALF or loser.parents else "read already rounded"
        message = (
            f"{loser.site.op} {how} values of up to {amount(peak(exact))}, and was off by up to "
            f"{amount(peak(loser.values - exact))}.{consequence}"
        )
    return replace(
        _finding(Kind.DRIFT, loser.site, message, moment, trace, call), diffuse=bool(indices) or not sudden
    )


def _lost_the_digits(
    shown: TracedCall, errors: list[float], trace: Trace, expected: dict[tuple[object, ...], torch.Tensor]
) -> TracedCall:
    """Goes back from an op that magnifies an error, as a cosine or a difference does, to the op that made it.

    Every 16-bit op rounds a little, so the way back ends in the first module in which one did.
    """

    def absolute(call: TracedCall) -> float:
        index = call.site.call
        return errors[index] * peak(expected[call.key]) if errors[index] else 0.0

    call, home = shown, None
    while parents := [trace.calls[i] for i in call.parents if errors[i] > thresholds.FP32_ROUNDING]:
        parent = max(parents, key=absolute)
        narrows = call.dtype in HALF and any(dtype is torch.float32 for _, dtype in call.inputs)
        adds_error = call is not shown and errors[call.site.call] != errors[parent.site.call]
        if narrows or (call.dtype in HALF and adds_error and not call.is_view):
            home = call.site.module if home is None else home
            if parent.site.module != home or absolute(parent) < thresholds.INHERITED_SHARE * absolute(call):
                break
        call = parent
    return call
