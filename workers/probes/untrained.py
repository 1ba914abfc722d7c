"""Finds trainable weights that the run uses, and that never move."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..diagnosis.moment import Moment
from ..diagnosis.replay import Replayer
from ..runtime.live_objects import instances_of
from ..runtime.readout import read_numbers
from ..runtime.tensors import local, sample
from ..schema import thresholds
from ..schema.records import Finding
from ..schema.vocabulary import Mistake, Phase, Severity
from ..watch.probe import Found, Probe, Unseen
from ..watch.schedules import Pace
from ..watch.watch import Watch
from .audit import module_of, some_of
from .weight_uses import Reads, shaken, unregistered

_LONG_ENOUGH = 100  # steps of a user's run, after which it is told without waiting for its end
_FIRST_UPDATES = 8  # in which a weight that has a gradient must move


class Untrained(Probe):
    """A weight that is never used, like a pooler's or an idle expert's, is no concern."""

    check, looks_back = Mistake.UNTRAINED, True

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._trainable = {name: w for name, w in self.subject.parallel.parameters.items() if w.requires_grad}
        self._owners: dict[str, nn.Module] = {}  # of those that the model does not list
        listed = set(self.subject.parallel.parameters.values())
        for name, weight, owner in unregistered(self.subject.modules):
            if weight.requires_grad and weight not in listed and weight._base is None:
                self._trainable[name], self._owners[name] = weight, owner
        self._suspects = list(self._trainable)  # that have had no gradient but zeros
        self._start: dict[str, Tensor] | None = None  # samples of the weights that are in doubt
        self._has_replayed = False
        self._first_step, self._cut_off = watch.step, set[str]()

    def applies(self) -> bool:
        return self.subject.recorded is None

    def look(self) -> Found:
        watch, is_live = self.watch, self.subject.is_live
        if self._suspects and not (watch.last and is_live):  # whose gradients are gone by then
            self._clear_those_with_a_gradient()
        if self._start is None:
            self._start = {name: self._sample(name) for name in (*self._in_no_optimizer(), *self._suspects)}
        if self._cut_off and self._cut_off.isdisjoint(self._suspects):  # they only began late
            self._cut_off = set()
            self.measured.withdraw(Mistake.UNTRAINED)
        is_early = watch.is_due(Pace.CONDUCT) and watch.step == self._first_step + _FIRST_UPDATES
        if is_early or watch.last:
            yield from self._left_out()
        if is_early:
            yield from self._cleared_too_soon()
        if watch.last or (is_live and watch.step >= _LONG_ENOUGH and watch.is_due(Pace.REPLAYS)):
            with suppress(Unseen) if self._has_replayed else nullcontext():  # an earlier answer stands
                yield from self._without_a_gradient()
                self._has_replayed = True

    def _clear_those_with_a_gradient(self) -> None:
        """Waits for the device only while some weight has had nothing but zeros."""
        gradients = {name: self._trainable[name].grad for name in self._suspects}
        flags = {name: local(gradient).any() for name, gradient in gradients.items() if gradient is not None}
        graded = dict(zip(flags, read_numbers(list(flags.values())), strict=True))
        self._suspects = [name for name in self._suspects if not graded.get(name)]

    def _in_no_optimizer(self) -> list[str]:
        subject = self.subject
        if not subject.is_live:
            held = {name for theirs in subject.ranks.gather(list(subject.updated)) for name in theirs}
            return [name for name in self._trainable if name not in held]
        weights = _held_by(subject.optimizers)
        return [name for name, weight in self._trainable.items() if weight not in weights]

    def _left_out(self) -> Iterator[Finding]:
        """A master copy or an update by hand moves a weight that no optimizer holds."""
        subject = self.subject
        still = [name for name in self._in_no_optimizer() if not self._has_moved(name)]
        # An optimizer may wait for its turn.
        held = _held_by(instances_of(Optimizer)) if still and subject.is_live else set()
        names = [
            n for n in self._on_all_ranks(still) if n not in self._suspects and self._trainable[n] not in held
        ]
        others = _held_by(subject.optimizers) - set(subject.parallel.parameters.values())
        shapes = {
            w.shape for w in others if w.grad is not None or any(w in o.state for o in subject.optimizers)
        }
        names = [name for name in names if self._trainable[name].shape not in shapes]
        found = None
        if names and subject.updates >= 2:
            orphans = sum(weight.grad is None for weight in others) if subject.is_live else 0
            why = (
                " They are missing from model.parameters(), as in a plain list."
                if names[0] in self._owners
                else ""
            )
            if orphans:
                why = f" The optimizer holds {orphans:,} that the model lacks, as after a layer is replaced."
            found = Finding(
                Mistake.UNTRAINED,
                f"No optimizer holds {some_of(names)}. They get gradients, and have not moved in "
                f"{subject.updates:,} updates.{why}",
                "Build the optimizer once the model is complete, from all its weights. If they are meant to "
                "stay, set requires_grad=False.",
                Severity.NOTE if not orphans and self._seem_frozen(names) else Severity.FAULT,
                module_of(names),
                source=subject.conduct.line if subject.conduct else "",
                phase=Phase.OPTIMIZER,
                step=self.watch.step,
            )
        yield from islice(filter(None, subject.ranks.gather(found)), 1)

    def _cleared_too_soon(self) -> Iterator[Finding]:
        subject = self.subject
        has_none = (
            subject.conduct
            and subject.optimizers
            and subject.updates >= 2
            and self._suspects == list(self._trainable)
        )
        # An optimizer may step inside the backward pass.
        is_stuck = has_none and all(
            w.grad is not None or not self._has_moved(n) for n, w in self._trainable.items()
        )
        if not subject.ranks.any(not is_stuck) and subject.conduct and self._suspects:
            self._cut_off = set(self._suspects)
            yield Finding(
                Mistake.UNTRAINED,
                f"No weight had a gradient other than zeros in any of {subject.updates:,} updates, so "
                "nothing is learnt.",
                "Step the optimizer after the backward pass, and before zero_grad().",
                source=subject.conduct.line,
                phase=Phase.OPTIMIZER,
                step=self.watch.step,
            )

    def _seem_frozen(self, names: list[str], under_no_grad: bool = False) -> bool:
        """As a teacher or a pretrained backbone is. torch's own initialisation writes a weight just once."""
        modules, weights = self.subject.modules, [self._trainable[name] for name in names]
        if not any(
            (self._owners[n] if n in self._owners else modules[n.rpartition(".")[0]]).training for n in names
        ):
            return True
        share = sum(w.numel() for w in weights) / sum(w.numel() for w in self._trainable.values())
        is_fresh = any(weight._version == 1 for weight in weights)
        return not is_fresh and (under_no_grad or share >= thresholds.LARGE_PART)

    def _on_all_ranks(self, names: list[str]) -> list[str]:
        everyone = [set(theirs) for theirs in self.subject.ranks.gather(names)]
        return [name for name in names if all(name in theirs for theirs in everyone)]

    def _without_a_gradient(self) -> Iterator[Finding]:
        """One that no optimizer holds either, like a teacher's, is not meant to have one."""
        watch, replays, left_out = self.watch, self.watch.replays, set(self._in_no_optimizer())
        left_out = left_out if len(left_out) < len(self._trainable) else set()
        if names := self._on_all_ranks(
            [name for name in self._suspects if name not in left_out | self._owners.keys()]
        ):
            replays.hold(watch.step, watch.batch)
            answers = replays.ask(lambda moment: self._cut_off_among(names, replays.replayer, moment))
            for found, finding in islice(filter(None, answers.values()), 1):
                self._cut_off = set(found)
                yield finding

    def _cut_off_among(
        self, names: list[str], replayer: Replayer, moment: Moment
    ) -> tuple[list[str], Finding] | None:
        reads = Reads(set(names))
        replayed = replayer.run(moment, replayer.policy, reads)
        used = [name for name in names if name in reads.seen and replayed.sound]
        missing = [name for name in used if name not in replayed.gradients and not self._has_moved(name)]
        zero = [name for name in used if name in replayed.gradients and not reads.was_passed_over(name)]
        zero = [name for name in zero if not self._cancels(name)]
        if zero:
            # Zeros that fp32 lacks are an underflow. Those that end once other weights move are a slow start.
            later = replayer.run(shaken(moment, names, replayer.model), replayer.fp32).gradients
            zero = [name for name in zero if name in later and not later[name].any()]
        found, causes = missing + zero, []
        if not found:
            return None
        if missing:
            causes.append("no_grad, detach, or a reentrant checkpoint whose inputs need no gradient")
        if zero:
            causes.append("round or sign, a factor that stays zero, or an activation that is always flat")
        on_purpose = not zero and reads.under_no_grad.issuperset(found) and self._seem_frozen(found, True)
        op, line = reads.seen[found[0]]
        return found, Finding(
            Mistake.UNTRAINED,
            f"{some_of(found)}{' are' if found[1:] else ' is'} trainable and used, but never got a gradient"
            f"{' other than all zeros' if zero else ''} in {moment.step + 1:,} steps, and so learnt nothing.",
            f"Look for {'; and for '.join(causes)}. If that is meant, set requires_grad=False.",
            Severity.NOTE if on_purpose else Severity.FAULT,
            module_of(found),
            op,
            line,
            Phase.BACKWARD,
            moment.step,
        )

    def _cancels(self, name: str) -> bool:
        """As a bias does in a loss over pairs: the gradient does reach its layer."""
        module = name.rpartition(".")[0]
        beside = (other for other in self._trainable if other.rpartition(".")[0] == module)
        is_a_leaf = not self.subject.modules[module]._modules
        return is_a_leaf and self._trainable[name].dim() == 1 and any(n not in self._suspects for n in beside)

    def _sample(self, name: str) -> Tensor:
        return sample(local(self._trainable[name].detach()).real, 1024)

    def _has_moved(self, name: str) -> bool:
        """As by a moving average of the user's own."""
        then = (self._start or {}).get(name)
        return then is None or not torch.equal(then, self._sample(name))

    def state(self) -> dict[str, Any]:
        return {"ungraded": self._suspects}

    def resume(self, state: dict[str, Any]) -> None:
        self._suspects = state.get("ungraded", self._suspects)


def _held_by(optimizers: list[Optimizer]) -> set[Tensor]:
    groups = (group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ()))
    return {weight for group in groups for weight in group["params"]}
