"""The saved state of one step: enough to run it again on an unwrapped model."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..runtime.module_state import LocalState, read_state, same_value
from ..runtime.paging import Pager
from ..runtime.subject import Subject
from ..runtime.tensors import map_tensors


@dataclass(frozen=True)
class Moment:
    step: int
    batch: Any
    weights: dict[str, Tensor]
    ranks: list[LocalState]
    loss_scale: float


class StateKeeper:
    """Saves the state before every step, cheaply: mostly only that of modules seen to change."""

    def __init__(self, subject: Subject) -> None:
        self.modules = subject.modules
        self._subject = subject
        self._changing: dict[str, nn.Module] = {}
        self._whole: LocalState | None = None  # every module's, when it was last read
        self._before: LocalState | None = None
        self._steps = 0

    def before_step(self, replayed: bool = False) -> None:
        """`replayed` where the step is sure to be: a module may run, and so change, for the first time."""
        device = self._subject.ranks.device
        if replayed or self._steps.bit_count() <= 1:  # and at steps 0, 1, 2, 4, 8, ...
            self._before = read_state(self.modules, device)
            self._note_changes(self._before)
        else:
            self._before = read_state(self._changing, device)
        self._steps += 1

    def adopt(self, state: LocalState) -> None:
        """The state from before a step that had begun when this keeper was made."""
        self._before = self._whole = state

    def _note_changes(self, now: LocalState) -> None:
        if self._whole:
            earlier = self._whole.buffers | self._whole.attributes
            for key, value in (now.buffers | now.attributes).items():
                if key[0] not in self._changing and not same_value(value, earlier.get(key)):
                    self._changing[key[0]] = self.modules[key[0]]
        self._whole = now

    def local_state(self) -> LocalState:
        then, whole = self._before, self._whole
        if then is None or whole is None:  # validation may fail before the first step
            return read_state(self.modules, self._subject.ranks.device)
        if then is whole:
            return whole
        now = read_state(self.modules, self._subject.ranks.device)
        return LocalState(then.random, now.buffers | then.buffers, now.attributes | then.attributes)

    def moment(self, step: int, batch: Any, pager: Pager, wanted: bool) -> Moment | None:
        """Every rank must ask, before the update."""
        subject, weights = self._subject, {}
        for name, parameter in subject.parallel.parameters.items():
            whole = subject.parallel.whole(name, parameter.detach())
            if wanted:
                weights[name] = pager.adopt_copy(whole)
        own = map_tensors(Tensor.cpu, self.local_state())
        states = [own] if subject.is_live else subject.ranks.gather(own)
        if subject.parallel.shares_buffers:
            states = [LocalState(state.random, states[0].buffers, state.attributes) for state in states]
        return Moment(step, batch, weights, states, subject.scaler.scale) if wanted else None

    def moment_alone(self, step: int, batch: Any) -> Moment:
        """For a rank that raised, and so cannot ask the others. Sharded weights stay as they were built."""
        subject = self._subject
        parameters = {} if subject.parallel.sharded else subject.parallel.parameters
        weights = {name: parameter.detach().cpu() for name, parameter in parameters.items()}
        return Moment(step, batch, weights, [self.local_state()] * subject.ranks.size, subject.scaler.scale)
