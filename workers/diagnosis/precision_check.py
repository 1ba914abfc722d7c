"""Compares a step in the trial's precision with the same step in fp32."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..emulation import same_masks_in_every_dtype
from ..precision.policy import Policy
from ..runtime.module_state import hookable
from ..runtime.tensors import floats_in, rounding_error, sample
from ..schema import thresholds
from ..schema.gradient_rule import gradients_are_wrong
from ..schema.records import Fault, GradientCheck
from ..schema.vocabulary import Kind, Phase
from ..tap.ops import seeing_calls
from .choices import Choices, FollowedChoices
from .localise import Located, silent_fault
from .moment import Moment
from .reference import reference_for
from .replay import Observer, Replayed, Replayer, gradient_error, squared_differences
from .ruined_inputs import ruined_input


class ModuleOutputs(Observer):
    def __init__(self, choices: Choices | None = None) -> None:
        self.samples: dict[str, Tensor] = {}
        self._choices = choices

    @contextmanager
    def forward(self, model: nn.Module) -> Iterator[None]:
        def keep(name: str, output: Any) -> None:
            if name not in self.samples and (tensors := floats_in(output)):
                self.samples[name] = sample(tensors[0], 4096)

        with ExitStack() as hooks, seeing_calls(self._choices.see) if self._choices else nullcontext():
            for name, module in hookable(model.named_modules()):
                hooks.enter_context(
                    module.register_forward_hook(lambda _, __, out, name=name: keep(name, out))
                )
            yield


@dataclass(frozen=True)
class Floors:
    """What an error is not held against. Near a minimum, for one, the true gradient vanishes."""

    norm: float = 0.0  # errors are taken against at least this
    gradient: float = 0.0  # an element that is smaller would make no update in fp32 either
    lag: bool = False  # the weights started on the 16-bit grid, so rounding hides their first updates

    @classmethod
    def of(cls, first_norm: float | None, adam_eps: float | None, lag: bool = False) -> "Floors":
        least_gradient = thresholds.LEAST_GRADIENT_IN_EPS * (adam_eps or 1e-8)
        return cls(thresholds.LEAST_NORM_SHARE * (first_norm or 0.0), least_gradient, lag)


@dataclass(frozen=True)
class Comparison:
    check: GradientCheck
    finding: Located | None
    own: Replayed  # the unwrapped pass in the trial's precision
    narrow: Sequence[str] = ()  # the modules that refuse fp32, and so were in 16 bits on both sides
    error: Exception | None = None  # that either pass raised


def compare_with_fp32(replayer: Replayer, moment: Moment, policy: Policy, floors: Floors) -> Comparison:
    policy = policy.unquantised  # quantised products have a probe of their own, and would drown the rest
    with same_masks_in_every_dtype(policy.device):
        comparison = _compare(replayer, moment, policy, floors)
        lags = floors.lag and policy.mode.autocast and moment.step
        if not (lags and gradients_are_wrong(comparison.check, policy.mode.format)):
            return comparison
        # fp32 gets the weights as autocast shows them, so that only the arithmetic differs.
        shown = {
            name: value.to(policy.compute).float()
            if value.dtype is torch.float32 and value.dim() > 1
            else value
            for name, value in moment.weights.items()
        }
        return replace(_compare(replayer, replace(moment, weights=shown), policy, floors), own=comparison.own)


def _compare(replayer: Replayer, moment: Moment, policy: Policy, floors: Floors) -> Comparison:
    outputs, fp32_outputs = ModuleOutputs(), ModuleOutputs()
    own, fp32 = replayer.run(moment, policy, outputs), replayer.run(moment, replayer.fp32, fp32_outputs)
    reference, narrow = replayer.fp32, list[str]()
    if own.sound and fp32.error:
        nearest, _ = reference_for(replayer, moment, policy, fp32)
        reference, narrow, fp32_outputs = nearest, list(nearest.narrow), ModuleOutputs()
        fp32 = replayer.run(moment, reference, fp32_outputs)
    if not own.sound or not fp32.sound:
        return Comparison(GradientCheck(moment.step), None, own, error=own.error or fp32.error)
    error = gradient_error(own.gradients, fp32.gradients, floors.norm)
    underflow, flushed = _flushed(own.gradients, fp32.gradients, floors.gradient)
    if flushed is not None or error > policy.mode.format.gradient_tolerance * thresholds.TRACED_SHARE:
        followed, followed_outputs = _with_the_same_choices(replayer, moment, policy, reference) or (
            fp32,
            fp32_outputs,
        )
        if followed.sound and gradient_error(own.gradients, followed.gradients, floors.norm) < error:
            fp32, fp32_outputs = followed, followed_outputs
            error = gradient_error(own.gradients, fp32.gradients, floors.norm)
            underflow, flushed = _flushed(own.gradients, fp32.gradients, floors.gradient)
    output_error = max(
        (
            rounding_error(outputs.samples.get(name, value), value)
            for name, value in fp32_outputs.samples.items()
        ),
        default=0.0,
    )
    limits, finding = policy.mode.format, None
    if error > limits.gradient_tolerance or output_error > limits.output_tolerance or flushed is not None:
        finding = silent_fault(replayer, moment, policy, reference)
    if finding is None and flushed is not None:
        message = "Most of this module's gradient is zero, where in fp32 it is not."
        finding = Located(
            Fault(Kind.UNDERFLOW, flushed, "", Phase.BACKWARD, moment.step, "", message),
            [flushed],
            diffuse=True,
        )
    if finding is None and error > limits.gradient_tolerance:
        differences = squared_differences(own.gradients, fp32.gradients)
        worst = max(differences, key=differences.__getitem__).rpartition(".")[0]
        message = "No single op explains it; this module's gradient is furthest from fp32."
        finding = Located(
            Fault(Kind.DRIFT, worst, "", Phase.BACKWARD, moment.step, "", message), [worst], diffuse=True
        )
    check = GradientCheck(
        moment.step, error, output_error, underflow, flushed, finding.fault if finding else None
    )
    if finding and finding.diffuse and gradients_are_wrong(check, limits):
        check = replace(
            check,
            sensitivity=_sensitivity(replayer, moment, policy, reference, fp32, floors.norm),
            diffuse=True,
        )

    def is_about_as_wrong(replayed: Replayed) -> bool:
        share = thresholds.EXPLAINED_SHARE
        return (
            replayed.sound and gradient_error(replayed.gradients, fp32.gradients, floors.norm) > share * error
        )

    wrong = gradients_are_wrong(check, limits) and flushed is None
    if wrong and (fault := ruined_input(replayer, moment, policy, is_about_as_wrong)):
        finding, check = Located(fault, [""]), replace(check, precision_fault=fault)
    return Comparison(check, finding, own, narrow)


def _with_the_same_choices(
    replayer: Replayer, moment: Moment, policy: Policy, reference: Policy
) -> tuple[Replayed, ModuleOutputs] | None:
    """The step in fp32, taking the trial's side in near ties. None if it makes no choice."""
    leading, nudged = Choices(), Choices()
    replayer.run(moment, policy, ModuleOutputs(leading))
    if not leading.scores:
        return None
    replayer.run(_nudged(moment, policy), reference, ModuleOutputs(nudged))
    outputs = ModuleOutputs(FollowedChoices(leading, nudged, policy.mode.format))
    return replayer.run(moment, reference, outputs), outputs


def _nudged(moment: Moment, policy: Policy, direction: int = 1) -> Moment:
    """With each weight moved by about the format's rounding."""
    size = direction * thresholds.NUDGE_SPACINGS * policy.mode.format.spacing
    generator = torch.Generator().manual_seed(0)
    moved = {
        name: value.float() * (1 + size * (2 * torch.rand(value.shape, generator=generator) - 1))
        for name, value in moment.weights.items()
        if value.is_floating_point()
    }
    return replace(moment, weights=moment.weights | moved)


def _sensitivity(
    replayer: Replayer, moment: Moment, policy: Policy, reference: Policy, fp32: Replayed, least_norm: float
) -> float:
    """How far fp32's own gradient moves when the weights move by about the format's rounding.

    ReLU, max-pooling and depth can make that large in a model that trains well. The weights move one way
    and then the other, so that every near tie falls on its other side once.
    """
    errors = [0.0]
    for direction in (1, -1):
        outcome = replayer.run(_nudged(moment, policy, direction), reference)
        errors += [gradient_error(outcome.gradients, fp32.gradients, least_norm)] if outcome.sound else []
    return max(errors)


def _flushed(
    own: dict[str, Tensor], fp32: dict[str, Tensor], least_gradient: float
) -> tuple[float, str | None]:
    """The share of gradient elements lost, and the last module that lost most of one that matters."""
    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(4, dtype=torch.float64))
    for name, exact in fp32.items():
        lost = exact if name not in own else exact * (own[name] == 0)
        counts = [lost.count_nonzero(), exact.count_nonzero()]
        energies = [torch.linalg.vector_norm(values, dtype=torch.float64) ** 2 for values in (lost, exact)]
        totals[name.rpartition(".")[0]] += torch.tensor([float(value) for value in counts + energies])
    flushed = None
    for module, (_, count, lost_energy, energy) in totals.items():
        if lost_energy > thresholds.FLUSHED_SHARE * energy and (energy / count) ** 0.5 > least_gradient:
            flushed = module
    lost_count, count = (sum(float(total[index]) for total in totals.values()) for index in (0, 1))
    return lost_count / count if count else 0.0, flushed
