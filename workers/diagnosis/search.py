"""Searches, by replaying one saved step, for the fewest modules that cure it."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from typing import Any

from torch import Tensor, nn

from ..precision.islands import contains, is_container, select
from ..precision.policy import Policy
from ..runtime.tensors import is_finite
from ..schema.gradient_rule import gradients_are_wrong
from .localise import Located, loud_fault
from .moment import Moment
from .precision_check import Floors, compare_with_fp32
from .replay import Observer, Replayer

_MOST_ROUNDS = 200
_CANDIDATES = 6
_MERGE_GROWTH = 1.25  # one parent replaces several modules if it has at most so many times their parameters

Trouble = Callable[[list[str]], Located | None]


class _ForwardOnly(Observer):
    def wants_backward(self, loss: Tensor) -> bool:
        return False


class _WhileFinite(Observer):
    def wants_backward(self, loss: Tensor) -> bool:
        return is_finite(loss)


def modules_that_cure(
    replayer: Replayer, moment: Moment, floors: Floors, key: str = "fp32_modules"
) -> list[str] | None:
    """The policy's own modules for that config key, with those that the step needs. None if none help."""
    kept = list(getattr(replayer.policy, key))

    def policy_with(names: list[str]) -> Policy:
        change: dict[str, Any] = {key: kept + names}
        return replace(replayer.policy, **change)

    def trouble_with(names: list[str]) -> Located | None:
        return trouble(replayer, moment, policy_with(names), floors)

    def gives_a_loss(names: list[str]) -> bool:
        return replayer.run(moment, policy_with(names), _ForwardOnly()).sound

    with replayer.pager.paging():
        found = _Search(replayer.model, trouble_with, gives_a_loss, kept).run()
    return None if found is None else list(select(replayer.model, kept + found))


def trouble(replayer: Replayer, moment: Moment, policy: Policy, floors: Floors) -> Located | None:
    """What is wrong with the step under that policy, if anything."""
    start = moment.loss_scale
    # The scaler would find a scale that works, so the search must too.
    for scale in (start, start / 16, start / 256, 1.0) if policy.mode.scale_loss else (1.0,):
        scaled = replace(moment, loss_scale=scale)
        replayed = replayer.run(scaled, policy, _WhileFinite())
        if replayed.sound or replayed.error or not math.isfinite(replayed.loss):
            break
    if not replayed.sound:
        return loud_fault(replayer, scaled, policy)
    comparison = compare_with_fp32(replayer, scaled, policy, floors)
    return comparison.finding if gradients_are_wrong(comparison.check, policy.mode.format) else None


class _Search:
    def __init__(
        self, model: nn.Module, trouble: Trouble, gives_a_loss: Callable[[list[str]], bool], kept: list[str]
    ) -> None:
        self._modules = dict(model.named_modules())
        self._kept = list(select(model, kept))
        self._known: dict[frozenset[str], Located | None] = {}
        self._replay, self._gives_a_loss = trouble, gives_a_loss

    def _trouble(self, names: list[str]) -> Located | None:
        if frozenset(names) not in self._known:
            self._known[frozenset(names)] = self._replay(names)
        return self._known[frozenset(names)]

    def _cures(self, names: list[str]) -> bool:
        """Where a forward pass already says no, the fault need not be traced."""
        return (frozenset(names) in self._known or self._gives_a_loss(names)) and self._trouble(names) is None

    def run(self) -> list[str] | None:
        chosen: list[str] = []
        seen = set()
        for _ in range(_MOST_ROUNDS):
            finding = self._trouble(chosen)
            if finding is None:
                return self._pruned(self._merged(self._pruned(chosen))) if chosen else None
            seen.add(_place(finding))
            candidates = self._candidates(finding, chosen)
            if not candidates:
                return None
            # The first that moves the fault on; failing that the likeliest, as some faults need two.
            moved = (
                c
                for c in candidates
                if (after := self._trouble(_with(chosen, c))) is None or _place(after) not in seen
            )
            chosen = _with(chosen, next(moved, candidates[0]))
        return None

    def _candidates(self, finding: Located, chosen: list[str]) -> list[str]:
        """The module at fault, then the cheapest of those that fed it and those that hold it."""
        blamed, *others = finding.suspects
        around = sorted({*others[:3], *_parents(blamed)}, key=lambda name: (self._size([name]), name))
        return [
            name
            for name in dict.fromkeys([blamed, *around])
            if self._allowed(name) and not any(contains(island, name) for island in chosen + self._kept)
        ][:_CANDIDATES]

    def _allowed(self, name: str) -> bool:
        """Not the whole model, which would be another precision mode under a false name."""
        return bool(name) and not is_container(self._modules[name]) and self._size([name]) < self._size([""])

    def _size(self, names: list[str]) -> int:
        return sum(p.numel() for p in {p for name in names for p in self._modules[name].parameters()})

    def _pruned(self, chosen: list[str]) -> list[str]:
        for name in sorted(chosen, key=lambda name: -self._size([name])):
            fewer = [other for other in chosen if other != name]
            if self._cures(fewer):
                chosen = fewer
        return chosen

    def _merged(self, chosen: list[str]) -> list[str]:
        parents = {
            p for a, b in combinations(chosen, 2) for p in _parents(a) if contains(p, b) and self._allowed(p)
        }
        for parent in sorted(parents, key=lambda name: (self._size([name]), name)):
            inside = [name for name in chosen if contains(parent, name)]
            cheap = self._size([parent]) <= _MERGE_GROWTH * self._size(inside)
            if len(inside) > 1 and cheap and self._cures(_with(chosen, parent)):
                chosen = _with(chosen, parent)
        return chosen


def _place(finding: Located) -> tuple[str, ...]:
    fault = finding.fault
    return fault.module, fault.source, fault.op, fault.phase, fault.kind


def _parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts) - 1, 0, -1)]


def _with(chosen: list[str], name: str) -> list[str]:
    return [*(other for other in chosen if not contains(name, other)), name]
