"""What a forward pass may change in a model: its buffers, plain attributes and private generators."""

import copy
import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import randomness
from .tensors import map_tensors, tensors_in

# What torch's wrappers put into the names of modules and parameters.
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")

Key = tuple[str, str]  # a module's name, and the name of its buffer or attribute
_OWN_ATTRIBUTES = frozenset(vars(nn.Module())) | {"_flat_weights", "_flat_weight_refs"}
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


@dataclass(frozen=True)
class LocalState:
    """What differs between ranks, and what a forward pass may change: everything but the weights."""

    random: randomness.State
    buffers: dict[Key, Tensor]
    attributes: dict[Key, Any]


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str, Tensor)


def generator_state(generator: Any) -> Any:
    """In types that a checkpoint can hold."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        name, keys, *rest = generator.get_state()
        return name, np.asarray(keys).tolist(), *rest
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = copy.deepcopy(state)
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def _saved(value: Any) -> Any:
    """A private generator is saved as a dict of its state."""
    if isinstance(value, GENERATORS):
        return {"state": generator_state(value)}
    return map_tensors(lambda tensor: tensor.detach().clone(), value)


def _set_attribute(module: nn.Module, name: str, saved: Any, device: torch.device) -> None:
    if not isinstance(saved, dict):
        vars(module)[name] = map_tensors(lambda tensor: tensor.to(device, copy=True), saved)
    elif isinstance(generator := getattr(module, name, None), GENERATORS):
        set_generator_state(generator, saved["state"])


def same_value(one: Any, other: Any) -> bool:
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
            if key not in _OWN_ATTRIBUTES and (_is_plain(value) or isinstance(value, GENERATORS)):
                attributes[name, key] = _saved(value)
    return LocalState(randomness.capture(device), buffers, attributes)


def write_state(modules: dict[str, nn.Module], state: LocalState, device: torch.device) -> None:
    for (name, key), buffer in state.buffers.items():
        modules[name]._buffers[key] = buffer.to(device, copy=True)
    for (name, key), saved in state.attributes.items():
        _set_attribute(modules[name], key, saved, device)


def hookable(modules: Iterable[tuple[str, nn.Module]]) -> list[tuple[str, nn.Module]]:
    """Of named modules, those that take hooks: a TorchScript module takes none."""
    return [(name, module) for name, module in modules if not isinstance(module, torch.jit.ScriptModule)]
