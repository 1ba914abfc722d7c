"""The saved state of one step: enough to run it again on an unwrapped model."""

import copy
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import randomness
from ..tensors import map_tensors, tensors_in
from ..training.core import Trainer

Key = tuple[str, str]  # a module's name, and the name of its buffer or attribute
_OWN_ATTRIBUTES = frozenset(vars(nn.Module())) | {"_flat_weights", "_flat_weight_refs"}
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


@dataclass(frozen=True)
class LocalState:
    """What differs between ranks, and what a forward pass may change: everything but the weights."""

    random: randomness.State
    buffers: dict[Key, Tensor]
    attributes: dict[Key, Any]


@dataclass(frozen=True)
class Moment:
    step: int
    batch: Any
    weights: dict[str, Tensor]
    ranks: list[LocalState]
    loss_scale: float


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str, Tensor)


def _saved(value: Any) -> Any:
    """A copy that a checkpoint can hold. A private generator is saved as a dict of its state."""
    if isinstance(value, torch.Generator):
        return {"state": value.get_state()}
    if isinstance(value, random.Random):
        return {"state": value.getstate()}
    if isinstance(value, np.random.Generator):
        return {"state": value.bit_generator.state}
    if isinstance(value, np.random.RandomState):
        name, keys, *rest = value.get_state()
        return {"state": (name, np.asarray(keys).tolist(), *rest)}
    return map_tensors(lambda tensor: tensor.detach().clone(), value)


def _set_attribute(module: nn.Module, name: str, saved: Any, device: torch.device) -> None:
    current: Any = getattr(module, name, None)
    if not isinstance(saved, dict):
        vars(module)[name] = map_tensors(lambda tensor: tensor.to(device, copy=True), saved)
    elif isinstance(current, np.random.Generator):
        current.bit_generator.state = copy.deepcopy(saved["state"])
    elif isinstance(current, _GENERATORS):
        (current.setstate if isinstance(current, random.Random) else current.set_state)(saved["state"])  # type: ignore[union-attr]


def _same(one: Any, other: Any) -> bool:
    def outline(value: Any) -> Any:
        return map_tensors(lambda tensor: (tensor.shape, tensor.dtype), value)

    return outline(one) == outline(other) and all(
        a.is_sparse or torch.equal(a, b) for a, b in zip(tensors_in(one), tensors_in(other), strict=True)
    )


def read_state(modules: dict[str, nn.Module], device: torch.device) -> LocalState:
    buffers, attributes = {}, {}
    for name, module in modules.items():
        for key, buffer in module._buffers.items():
            if buffer is not None:
                buffers[name, key] = buffer.detach().clone()
        for key, value in vars(module).items():
            if key not in _OWN_ATTRIBUTES and (_is_plain(value) or isinstance(value, _GENERATORS)):
                attributes[name, key] = _saved(value)
    return LocalState(randomness.capture(device), buffers, attributes)


def write_state(modules: dict[str, nn.Module], state: LocalState, device: torch.device) -> None:
    for (name, key), buffer in state.buffers.items():
        modules[name]._buffers[key] = buffer.to(device, copy=True)
    for (name, key), saved in state.attributes.items():
        _set_attribute(modules[name], key, saved, device)


class StateWatch:
    """Saves the state before every step, cheaply: after the first, only that of modules which changed."""

    def __init__(self, trainer: Trainer) -> None:
        self.modules = {name: module for module, name in trainer.names.items()}
        self._trainer = trainer
        self._changing: dict[str, nn.Module] | None = None

    def before_step(self) -> None:
        device = self._trainer.ranks.device
        if self._changing is None and hasattr(self, "_before"):
            now, then = read_state(self.modules, device), self._before
            earlier = then.buffers | then.attributes
            changed = {
                key[0]
                for key, value in (now.buffers | now.attributes).items()
                if not _same(value, earlier.get(key))
            }
            self._changing = {name: self.modules[name] for name in changed}
        self._before: LocalState = read_state(
            self.modules if self._changing is None else self._changing, device
        )

    def local_state(self) -> LocalState:
        now = read_state(self.modules, self._trainer.ranks.device)
        then = getattr(self, "_before", now)  # validation may fail before the first step
        if self._changing is None:
            return then
        return LocalState(then.random, now.buffers | then.buffers, now.attributes | then.attributes)

    def moment(self, step: int, batch: Any) -> Moment | None:
        """Every rank must ask, before the update. Only rank 0 gets it."""
        trainer = self._trainer
        weights = {}
        for name, parameter in trainer.parallel.parameters.items():
            whole = trainer.parallel.whole(name, parameter.detach())
            if trainer.ranks.first:
                weights[name] = whole.cpu()
        states = trainer.ranks.gather(map_tensors(Tensor.cpu, self.local_state()))
        if trainer.parallel.shares_buffers:
            states = [LocalState(state.random, states[0].buffers, state.attributes) for state in states]
        return Moment(step, batch, weights, states, trainer.scaler.scale) if trainer.ranks.first else None

    def moment_alone(self, step: int, batch: Any) -> Moment:
        """For a rank that raised, and so cannot ask the others. Sharded weights stay as they were built."""
        trainer = self._trainer
        parameters = {} if trainer.parallel.sharded else trainer.parallel.parameters
        weights = {name: parameter.detach().cpu() for name, parameter in parameters.items()}
        return Moment(step, batch, weights, [self.local_state()] * trainer.ranks.size, trainer.scaler.scale)
