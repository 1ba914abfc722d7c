"""Whether a model that began in training mode trains on in evaluation mode."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import nn

from ...diagnosis.moment import Moment
from ...diagnosis.replay import Observer
from ...runtime.conduct import Backward
from ...runtime.module_state import same_value
from ...schema.records import Finding
from ...schema.vocabulary import Mistake, Phase
from ...watch.watch import Watch
from . import Audit

_IN_A_ROW = 3  # updates


class EvalMode(Audit):
    check, phase = Mistake.EVAL_MODE, Phase.FORWARD

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._began = {module for module in self.subject.names if module.training}
        self._trained = self._began or set(
            self.subject.names
        )  # a whole model in evaluation mode is worth a note
        self._switched: set[nn.Module] = set()  # of those, in the latest pass
        self._since: dict[Any, list[int]] = {}  # for each optimizer, the steps in a row
        self._judged: set[frozenset[nn.Module]] = set()

    def backward(self, done: Backward) -> AbstractContextManager[Any]:
        self._switched = {module for module in self._trained if not module.training}
        return nullcontext()

    def examine(self) -> Iterator[Finding]:
        """One that is not being updated may rest, as a critic does while its generator trains."""
        conduct, names = self.conduct, self.subject.names
        updated = {w for w in conduct.parameters if w.grad is not None} if self._switched else set()
        holders = [module for module in self._switched if not updated.isdisjoint(module.parameters())]
        inside = frozenset(each for holder in holders for each in holder.modules() if each in self._switched)
        self._trained |= {m for m in names if m.training} if self.watch.step < _IN_A_ROW else set()
        steps = self._since[conduct.optimizer] = [*self._since.get(conduct.optimizer, []), self.watch.step]
        del steps[_IN_A_ROW if inside else 0 :]
        is_ripe = len(steps) == _IN_A_ROW and inside not in self._judged
        affected = [module for module in names if module in inside and _heeds_the_mode(module)]
        effect = _effect_of(affected, names) if is_ripe else ""
        self._judged |= {inside} if is_ripe else set()
        if self.subject.ranks.any(is_ripe and not effect):
            effect = effect or self._replayed([names[module] for module in inside])
        if is_ripe and effect:
            outermost = next(module for module in names if module in inside)
            around = (line for module, line in conduct.eval_lines.items() if outermost in module.modules())
            began = bool(self._began)
            yield self.finding(
                f"{names[outermost] or 'The model'} {'began in training mode, but ' if began else ''}has "
                "trained in evaluation mode "
                f"{f'since step {steps[0]:,} at the latest' if began else 'from the start'}. {effect}",
                "Call train() before training, and again after each evaluation.",
                conduct.eval_lines.get(outermost) or next(around, conduct.line),
                is_a_fault=began and any(holder._modules for holder in holders),  # some freeze their norms
                module=names[outermost],
            )

    def _replayed(self, switched: list[str]) -> str:
        """For a model that reads its mode in its own code."""
        replays = self.watch.replays

        def question(moment: Moment) -> str:
            replayer = replays.replayer
            resting, training = (
                replayer.run(moment, replayer.fp32, _InMode(switched, on)) for on in (False, True)
            )
            if not same_value(resting.buffers, training.buffers):
                return "Its running statistics have stopped."
            if resting.loss == training.loss and resting.drew_random_numbers == training.drew_random_numbers:
                return ""
            return f"Its loss is {resting.loss:.4g}, and would be {training.loss:.4g} in training mode."

        replays.hold(self.watch.step, self.watch.batch)
        return max(replays.ask(question).values())


@dataclass
class _InMode(Observer):
    modules: list[str]
    training: bool

    def forward(self, model: nn.Module) -> AbstractContextManager[Any]:
        for name in self.modules:
            model.get_submodule(name).training = self.training
        return nullcontext()


def _drops(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p > 0
    return isinstance(module, nn.RNNBase | nn.MultiheadAttention) and module.dropout > 0


def _heeds_the_mode(module: nn.Module) -> bool:
    return _drops(module) or getattr(module, "track_running_stats", False) is True


def _effect_of(affected: list[nn.Module], names: dict[nn.Module, str]) -> str:
    dropping = next(filter(_drops, affected), None)
    norm = next((module for module in affected if not _drops(module)), None)
    effects = (
        [f"Dropout is off, as in {names[dropping]}, so it overfits sooner."] if dropping is not None else []
    )
    if norm is not None:
        effects.append(f"Running statistics are frozen, as in {names[norm]}, while the weights move on.")
    return " ".join(effects)
