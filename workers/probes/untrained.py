"""Finds trainable weights that the forward pass uses, and whose gradient is always missing or all zeros."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..diagnosis.moment import Moment
from ..diagnosis.replay import Observer, Replayer
from ..precision.islands import is_container
from ..runtime.module_state import hookable
from ..runtime.readout import read_numbers
from ..runtime.tensors import floats_in, local, tensors_in
from ..schema import thresholds
from ..tap.ops import seeing_calls
from ..watch.probe import Found, Probe
from ..watch.schedules import Pace
from ..watch.watch import Watch

_LONG_ENOUGH = 100  # steps of a user's run, after which it is told without waiting for its end


class Untrained(Probe):
    """A weight that is never used, like a pooler's or an idle expert's, is no concern."""

    check, looks_back = "untrained", True

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._suspects = [
            name for name, each in self.subject.parallel.parameters.items() if each.requires_grad
        ]

    def look(self) -> Found:
        watch, replays, is_live = self.watch, self.watch.replays, self.subject.is_live
        if self._suspects and not (watch.last and is_live):  # whose gradients are gone by then
            self._clear_those_with_a_gradient()
        if not (watch.last or (is_live and watch.step >= _LONG_ENOUGH and watch.is_due(Pace.REPLAYS))):
            return ()
        everyone = [set(theirs) for theirs in self.subject.ranks.gather(self._suspects)]
        if not (names := [name for name in self._suspects if all(name in theirs for theirs in everyone)]):
            return ()
        replays.hold(watch.step, watch.batch)
        return filter(
            None, replays.ask(lambda moment: _warning_for(names, replays.replayer, moment)).values()
        )

    def _clear_those_with_a_gradient(self) -> None:
        """Waits for the device only while some weight has had nothing but zeros."""
        gradients = {name: self.subject.parallel.parameters[name].grad for name in self._suspects}
        flags = {name: local(gradient).any() for name, gradient in gradients.items() if gradient is not None}
        graded = dict(zip(flags, read_numbers(list(flags.values())), strict=True))
        self._suspects = [name for name in self._suspects if not graded.get(name)]

    def state(self) -> dict[str, Any]:
        return {"ungraded": self._suspects}

    def resume(self, state: dict[str, Any]) -> None:
        self._suspects = state.get("ungraded", self._suspects)


def _warning_for(names: list[str], replayer: Replayer, moment: Moment) -> str | None:
    reads = _Reads(set(names))
    replayed = replayer.run(moment, replayer.policy, reads)
    used = [name for name in names if name in reads.seen and replayed.sound]
    missing = [name for name in used if name not in replayed.gradients]
    zero = [name for name in used if name in replayed.gradients and not reads.was_passed_over(name)]
    if zero:
        # Zeros that fp32 lacks are an underflow. Those that end once other weights move are a slow start.
        later = replayer.run(_shaken(moment, names, replayer.model), replayer.fp32).gradients
        zero = [name for name in zero if name in later and not later[name].any()]
    found, causes = missing + zero, []
    if not found:
        return None
    if missing:
        causes.append("no_grad, detach, or a reentrant checkpoint whose inputs need no gradient")
    if zero:
        causes.append("round or sign, a factor that stays zero, or an activation that is always flat")
    subject = f"{found[0]} is" if len(found) == 1 else f"{len(found)} weights, such as {found[0]}, are"
    return (
        f"{subject} trainable and used, but never got a gradient{' other than all zeros' if zero else ''}. "
        f"Look for {'; and for '.join(causes)}. If that is meant, set requires_grad=False."
    )


def _shaken(moment: Moment, ungraded: list[str], model: nn.Module) -> Moment:
    """With the weights that do get a gradient moved at random, about as far as training may move them."""
    generator, weights = torch.Generator().manual_seed(0), dict(moment.weights)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and name not in ungraded and floats_in(weights.get(name)):
            value = weights[name].float()
            size = max(thresholds.SHAKEN_SHARE * float(value.square().mean().sqrt()), thresholds.LEAST_SHAKE)
            weights[name] = value + size * torch.randn(value.shape, generator=generator).to(value.device)
    return replace(moment, weights=weights)


class _Reads(Observer):
    def __init__(self, wanted: set[str]) -> None:
        self.seen: set[str] = set()
        self._wanted = wanted
        self._names: dict[Tensor, str] = {}
        # The weights of the members of one list that were given one input, as experts or heads are.
        self._rivals: dict[tuple[str, Tensor, str], set[str]] = defaultdict(set)

    def was_passed_over(self, name: str) -> bool:
        """Whether the same weight of a rival has had a gradient. This one's turn may yet come."""
        return any(name in rivals and rivals - self._wanted for rivals in self._rivals.values())

    @contextmanager
    def forward(self, model: nn.Module) -> Iterator[None]:
        self._names = {weights: name for name, weights in model.named_parameters() if name in self._wanted}
        with ExitStack() as hooks:
            for name, module in hookable(model.named_modules()):
                if name and is_container(model.get_submodule(name.rpartition(".")[0])):
                    note = lambda member, args, name=name: self._note_rival(name, member, args)  # noqa: E731
                    hooks.enter_context(module.register_forward_pre_hook(note))
            with seeing_calls(self._see):
                yield

    def _note_rival(self, name: str, member: nn.Module, args: Any) -> None:
        for given in floats_in(args[:1]):
            for key, weights in member.named_parameters():
                if weights.requires_grad:
                    self._rivals[name.rpartition(".")[0], given, key].add(f"{name}.{key}")

    def _see(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if floats_in(result) and not getattr(func, "__name__", "").startswith("new_"):
            self.seen.update(self._names[t] for t in tensors_in((args, kwargs)) if t in self._names)
        return result
