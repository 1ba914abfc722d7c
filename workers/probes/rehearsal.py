"""Rehearses the long run on a copy of the optimizer, to see what 16-bit weights and moments will lose.

A short trial sees Adam's largest steps. Later its gradients are mostly noise, and its rate decays. So the
copy is fed noise of the real gradients' size, once in the weights' format and once in fp64. Nothing here
knows any optimizer's formula.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..runtime import randomness
from ..runtime.optimizer_copies import copy_of, step_unseen
from ..runtime.subject import Subject
from ..runtime.tensors import HALF, local
from ..schema import thresholds
from ..schema.modes import MODES
from ..schema.records import NO_TURN, Rehearsal
from ..watch.probe import At, Found, Probe, Unseen
from ..watch.schedules import Pace

_SAMPLED, _COLUMNS = 8192, 32  # as a matrix, since some optimizers take nothing else
_STEPS = 32  # after which Adam's first moment has forgotten its start
_RATES = 12  # halvings of the rate
_PUSH = 3  # spacings by which a steady push should move a weight in all, a tenth of one at a time


@dataclass(frozen=True)
class _Sample:
    """Of one parameter group's weights of one dtype."""

    optimizer: Optimizer
    group: dict[str, Any]
    weights: Tensor
    gradients: Tensor
    modules: list[str]  # of each weight
    size: int  # of what was sampled from

    @property
    def rate(self) -> float:
        return float(self.group.get("initial_lr", self.group["lr"]))


class LongRun(Probe):
    check, pace, at = "long_run", Pace.REHEARSALS, At.UPDATE

    def applies(self) -> bool:
        return MODES[self.subject.spec.precision].weights != "float32" or any(
            weight.dtype in HALF for weight in self.subject.updated.values()
        )

    def is_due(self) -> bool:
        is_first = self.watch.is_due(Pace.UPDATES) and self.measured.check(self.check).reason == NO_TURN
        return is_first or super().is_due()

    def look(self) -> Found:
        self.measured.rehearsal = _rehearse(self.subject)
        return ()


def _rehearse(subject: Subject) -> Rehearsal | None:
    """None where no 16-bit weight is updated."""
    found, failed = [], False
    with randomness.preserved(subject.ranks.device), torch.no_grad():
        for sample in _samples(subject):
            try:
                found.append((sample.size, _rehearsed(sample)))
            except Exception:  # an optimizer may need more than its groups and its state
                failed = True
    found = [pair for theirs in subject.ranks.gather(found) for pair in theirs]
    if subject.ranks.any(failed) and not found:
        raise Unseen("A copy of the optimizer does not run, so its later updates cannot be rehearsed.")
    return _combined(found) if found else None


def _samples(subject: Subject) -> list[_Sample]:
    names = {tensor: name for name, tensor in subject.updated.items()}
    samples = []
    for optimizer in subject.optimizers:
        for group in optimizer.param_groups:
            for dtype in HALF:
                pushed = [
                    p for p in group["params"] if p.dtype is dtype and p.grad is not None and p in names
                ]
                if sample := _sample(optimizer, group, {names[p]: p for p in pushed}):
                    samples.append(sample)
    return samples


def _sample(optimizer: Optimizer, group: dict[str, Any], parameters: dict[str, Any]) -> _Sample | None:
    size = sum(local(parameter).numel() for parameter in parameters.values())
    stride = (size // _SAMPLED) | 1
    weights, gradients, modules = [], [], list[str]()
    for name, parameter in parameters.items():
        dense = parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad
        weight, gradient = (local(tensor).flatten()[::stride].cpu() for tensor in (parameter, dense))
        pushed = gradient != 0
        weights.append(weight[pushed])
        gradients.append(gradient[pushed])
        modules += [name.rpartition(".")[0]] * len(weights[-1])
    if not modules:
        return None
    chosen = torch.arange(-(-len(modules) // _COLUMNS) * _COLUMNS).view(-1, _COLUMNS) % len(modules)
    modules = [modules[index] for index in chosen.flatten().tolist()]
    return _Sample(optimizer, group, torch.cat(weights)[chosen], torch.cat(gradients)[chosen], modules, size)


class _Copy:
    def __init__(self, sample: _Sample, weights: Tensor, **settings: Any) -> None:
        self.weights = torch.nn.Parameter(weights.clone())
        simple = {key: False for key in ("foreach", "fused", "capturable") if key in sample.group}
        group = sample.group | simple | {"params": [self.weights], "lr": sample.rate} | settings
        group.pop("param_names", None)
        try:  # some make their state in the constructor
            self.optimizer = type(sample.optimizer)([group])  # type: ignore[call-arg]
        except (TypeError, ValueError):
            self.optimizer = copy_of(sample.optimizer, {})
            self.optimizer.param_groups = [group]

    def steps(self, gradients: Tensor) -> Tensor:
        """Takes a step for each gradient, and returns how far the weights moved."""
        before = self.weights.to(torch.float64, copy=True)
        for gradient in gradients:
            self.weights.grad = gradient.to(self.weights.dtype, copy=True)
            step_unseen(self.optimizer)
        return self.weights.double() - before

    def state_sizes(self) -> dict[str, float]:
        state = self.optimizer.state[self.weights]
        moments = {key: value for key, value in state.items() if isinstance(value, Tensor) and value.dim()}
        return {key: float(value.double().abs().sum()) for key, value in moments.items()}


def _rehearsed(sample: _Sample) -> Rehearsal:
    if _carries(sample):
        return Rehearsal(True, [0.0] * _RATES, "")
    weights = sample.weights
    draws = torch.randn((_STEPS + 1, *weights.shape), generator=torch.Generator().manual_seed(0))
    noise = draws * sample.gradients.float()
    exact, narrow = _Copy(sample, weights.double()), _Copy(sample, weights)
    moved = exact.steps(noise[1:]), narrow.steps(noise[1:])
    update = exact.steps(noise[:1])
    unmoved = [(weights + update / 2**halvings).to(weights.dtype) == weights for halvings in range(_RATES)]
    return Rehearsal(
        False,
        [float(still.float().mean()) for still in unmoved],
        _losing_most(sample.modules, unmoved[0].flatten().tolist()),
        _lost_decay(sample, noise[1:], *moved),
        *_stuck_state(exact, narrow, torch.zeros_like(noise[1:])),
    )


def _carries(sample: _Sample) -> bool:
    """Whether a steady push, too small to move a weight in one step, moves it over many."""
    weights = torch.linspace(1.25, 1.75, _COLUMNS**2).view(_COLUMNS, -1).to(sample.weights.dtype)
    push = torch.ones(_STEPS, *weights.shape)
    settings = {"weight_decay": 0.0} if "weight_decay" in sample.group else {}
    trial_rate, wanted = 1e-3, _PUSH * torch.finfo(weights.dtype).eps
    reached = _Copy(sample, weights.double(), lr=trial_rate, **settings).steps(push).abs().mean()
    moved = _Copy(sample, weights, lr=trial_rate * wanted / float(reached), **settings).steps(push)
    return float(moved.mean().abs()) > thresholds.MOVED_SHARE * wanted


def _losing_most(modules: list[str], unmoved: list[bool]) -> str:
    by_module: dict[str, list[bool]] = defaultdict(list)
    for module, is_unmoved in zip(modules, unmoved, strict=True):
        by_module[module].append(is_unmoved)
    return max(by_module, key=lambda module: sum(by_module[module]) ** 2 / len(by_module[module]))


def _lost_decay(sample: _Sample, noise: Tensor, exact_movement: Tensor, narrow_movement: Tensor) -> float:
    if not sample.group.get("weight_decay"):
        return 0.0
    direction = sample.weights.double()

    def shrinkage(movement: Tensor, weights: Tensor) -> float:
        undecayed = _Copy(sample, weights, weight_decay=0.0).steps(noise)
        return float(((undecayed - movement) * direction).sum() / direction.square().sum()) / _STEPS

    due, made = shrinkage(exact_movement, direction), shrinkage(narrow_movement, sample.weights)
    return due - made if due > 0 and made < thresholds.MOVED_SHARE * due else 0.0


def _stuck_state(exact: _Copy, narrow: _Copy, silence: Tensor) -> tuple[str, float]:
    """With no gradient, every moving average must decay."""

    def decays(copy: _Copy) -> dict[str, float]:
        before = copy.state_sizes()
        copy.steps(silence)
        after = copy.state_sizes()
        return {key: 1 - (after[key] / size) ** (1 / _STEPS) for key, size in before.items() if size > 0}

    due, made = decays(exact), decays(narrow)
    for key, decay in due.items():
        if decay > 0 and made.get(key, decay) < thresholds.MOVED_SHARE * decay:
            return key, decay
    return "", 0.0


def _combined(found: list[tuple[int, Rehearsal]]) -> Rehearsal:
    total, rehearsals = sum(size for size, _ in found), [rehearsal for _, rehearsal in found]
    stuck = max(rehearsals, key=lambda rehearsal: rehearsal.stuck_decay)
    return replace(
        stuck,
        carries=all(rehearsal.carries for rehearsal in rehearsals),
        lost=[sum(size * each.lost[index] for size, each in found) / total for index in range(_RATES)],
        module=max(found, key=lambda pair: pair[0] * pair[1].lost[0] ** 2)[1].module,
        lost_decay=max(rehearsal.lost_decay for rehearsal in rehearsals),
    )
