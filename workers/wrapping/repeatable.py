"""A call of a block that checkpointing can repeat. It needs torch alone, as `export` prints it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class _Hole:
    index: int


def _copied(value: Any, change: Callable[[Any], Any], seen: dict[int, Any]) -> Any:
    """Containers and plain objects as they are now, since a block may add to one, as to a key-value cache."""
    if isinstance(value, Tensor | _Hole):
        return change(value)
    if id(value) in seen:
        return seen[id(value)]
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        items = [_copied(item, change, seen) for item in value]
        return tuple.__new__(type(value), items) if hasattr(value, "_fields") else type(value)(items)
    has_state = type(value).__new__ is object.__new__ and hasattr(value, "__dict__") and not callable(value)
    if not (has_state or isinstance(value, list | dict)):
        return value
    twin = seen[id(value)] = copy.copy(value)
    for table, source in ((twin, value), (getattr(twin, "__dict__", {}), getattr(value, "__dict__", {}))):
        if isinstance(source, list | dict):
            for key, item in list(source.items() if isinstance(source, dict) else enumerate(source)):
                table[key] = _copied(item, change, seen)
    return twin


def _held(tables: list[Any]) -> list[tuple[Any, str, Tensor]]:
    return [(table, name, value) for table in tables for name, value in table.items() if value is not None]


class RepeatableCall:
    """One call of a block. Run again, it sees the arguments, buffers and dtypes of its first run.

    Under torch's checkpoint alone, BatchNorm's statistics are updated twice, and a cache is filled twice.
    """

    def __init__(self, block: nn.Module, forward: Callable[..., Any], arguments: Any, tensors: list[Tensor]):
        """`tensors` are those of the arguments that each run is handed."""
        self.forward, self.arguments = forward, arguments
        holes = {tensor: _Hole(index) for index, tensor in enumerate(tensors)}
        self.outline = _copied(arguments, lambda tensor: holes.get(tensor, tensor), {})
        self.buffers = _held([module._buffers for module in block.modules()])
        # The hook of an fp32 module, outside the checkpoint, may have put cast copies in the weights' place.
        weights = _held([module._parameters for module in block.modules()])
        self.casts = [(table, name, w.dtype) for table, name, w in weights if not isinstance(w, nn.Parameter)]

    def copy_of(self, buffer: Tensor) -> Tensor:
        return buffer.clone()

    def __call__(self, *tensors: Tensor) -> Any:
        if self.arguments is not None:
            (args, kwargs), self.arguments = self.arguments, None  # the caller may read its own after
            # Selective checkpointing refuses an op of the second run that the first did not have.
            self.buffers = [(table, name, self.copy_of(value)) for table, name, value in self.buffers]
            for *_, dtype in self.casts:
                torch.empty(0).to(dtype, copy=True)
            return self.forward(*args, **kwargs)
        args, kwargs = _copied(self.outline, lambda x: tensors[x.index] if isinstance(x, _Hole) else x, {})
        current = [(table, name, table[name]) for table, name, _ in self.buffers + self.casts]
        for table, name, value in self.buffers:
            table[name] = self.copy_of(value)
        for table, name, dtype in self.casts:
            table[name] = table[name].to(dtype)
        try:
            return self.forward(*args, **kwargs)
        finally:
            for table, name, value in current:
                table[name] = value
