"""What is known of a watched run: its model, its precision, its steps so far, and what was found in it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ..runtime.module_state import LocalState, read_state
from ..schema.records import Measurements, Step
from ..schema.spec import Spec, Train, Wrap
from . import healing
from .gauges import Gauges
from .history import History
from .inquiry import Cure, Finding
from .listener import Update
from .models import Roots
from .peers import Peers, rank_and_size
from .recorder import Recorder
from .subject import kept_in_fp32, loop_of, precision_of
from .tape import Setting


@dataclass
class Outcome:
    spec: Spec = field(default_factory=lambda: Spec(""))  # the nearest of ours to what the loop does
    first: Finding | None = None
    later: list[str] = field(default_factory=list)  # the warnings that stand for further faults
    cure: Cure | None = None
    healed_at: int | None = None  # the step after which `cure` was applied to the live model
    held_back: int = 0
    last_failed: int | None = None
    roots: list[str] = field(default_factory=list)  # the variables that the names begin with, if several


class Audience(Protocol):
    folder: Path

    def stepped(self, step: int, record: Step) -> None: ...

    def found(self, finding: Finding, healed: bool) -> None: ...

    def tell(self, line: str) -> None: ...


class Run:
    def __init__(self, roots: Roots, recorder: Recorder) -> None:
        self.roots, self.recorder = roots, recorder
        self.outcome, self.history, self.peers = Outcome(), History(), Peers()
        self.gauges: Gauges | None = None  # until the first update
        self.step, self.updates = -1, 0
        self._optimizers: list[Optimizer] = []
        self._stepped: set[Optimizer | None] = set()  # in the current step
        self._hooks: list[RemovableHandle] = []  # with which it was healed
        self._fitted_to: tuple[Any, ...] = ()
        self._first_state: tuple[int, LocalState] | None = None

    @property
    def next_step(self) -> int:
        return self.step + (self._stepped >= set(self._optimizers))

    def count(self, optimizer: Optimizer | None) -> bool:
        """A step ends when one of its optimizers steps again. Returns whether a new one begins."""
        new_step = not self._stepped or optimizer in self._stepped
        if new_step:
            self.step, self._stepped = self.step + 1, set()
        self._stepped.add(optimizer)
        if optimizer is not None and optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
            self.history.watched.optimizers = len(self._optimizers)
        return new_step

    def count_abandoned(self) -> None:
        self.step, self._stepped = self.step + 1, set(self._optimizers)

    def keep_first_state(self) -> None:
        """For the gauges that the first update will bring."""
        modules = {name: module for module, name in self.roots.names.items()}
        self._first_state = self.roots.version, read_state(modules, self.recorder.device)

    def forget_models(self) -> None:
        self.gauges, self._optimizers, self._stepped = None, [], set()

    def fit_gauges(self, update: Update | None = None) -> Gauges:
        """Makes new ones whenever the loop turns out to have another model or precision than was thought."""
        roots, habits, device = self.roots, self.recorder.habits, self.recorder.device
        key = roots.version, habits.autocast, habits.inner_autocast, self.outcome.healed_at
        if self.gauges is not None and key == self._fitted_to:
            return self.gauges
        precision, half = precision_of(roots, habits)
        healed = self.outcome.cure.modules if self.outcome.cure and self._hooks else []
        wide = [name for name in (*self.kept_in_fp32(precision), *healed) if name in roots.names.values()]
        names = {weight: name for name, weight in roots.parameters().items()}
        setting = Setting(roots.names, names, half, habits.autocast is not None, habits.inner_autocast)
        spec = Spec("", precision, device=device.type, fp32_modules=wide)
        loop = loop_of(roots, spec, setting, self._optimizers, device)
        loop.own_hooks, loop.updates = {handle.id for handle in self._hooks}, self.updates
        earlier, gauges = self.gauges, Gauges(loop, self.history.measured)
        if earlier is not None and self._fitted_to[0] == roots.version:
            gauges.states.adopt(earlier.states.local_state())
        elif self._first_state and self._first_state[0] == roots.version:
            gauges.states.adopt(self._first_state[1])
        self.gauges, self._fitted_to, self._first_state = gauges, key, None
        if self.outcome.first is None:
            self._describe(gauges, update)
        return gauges

    def kept_in_fp32(self, precision: str) -> list[str]:
        return kept_in_fp32(self.roots) if precision.endswith("-true") else []

    def heal(self, cure: Cure) -> None:
        assert self.gauges
        for handle in self._hooks:
            handle.remove()
        self._hooks = healing.run_in_fp32(self.gauges.subject, cure.modules, self.recorder.habits.compiles)
        self.outcome.healed_at = self.step

    def snapshot(self) -> Measurements:
        with self.recorder.paused():
            measured = self.gauges.snapshot() if self.gauges else self.history.measured
        first = self.outcome.first
        if first is None and measured.reason:  # watching failed, so what became of the run is not known
            return replace(measured, status="error", fault=None)
        if first is None or first.checks:  # wrong gradients are judged from these
            return replace(measured, status="finished", fault=None)
        return replace(measured, status="failed", fault=first.fault, fp32_same_step=first.fp32_same_step)

    def _describe(self, gauges: Gauges, update: Update | None) -> None:
        loop, measured, ranks = gauges.subject, self.history.measured, rank_and_size()[1]
        shard = "ddp" if ranks > 1 else "none"
        wrap = Wrap(shard="fsdp" if loop.parallel.sharded else shard)
        passes = update.passes if update else []
        train = Train(
            lr=loop.lr,
            accumulate=max(1, len(passes)),
            clip_norm=update.clipping.limit if update and update.clipping else None,
            compile=self.recorder.habits.compiles,
        )
        self.outcome.spec = replace(loop.spec, wrap=wrap, world_size=ranks, train=train, fp32_modules=[])
        self.outcome.roots = list(loop.model._modules) if self.roots.several else []
        weights = loop.parallel.parameters.values()
        measured.trained_parameters = sum(weight.numel() for weight in weights if weight.requires_grad)
        measured.frozen_parameters = sum(weight.numel() for weight in weights if not weight.requires_grad)
        measured.batch_size = sum(each.tape.rows for each in passes) * ranks or None
