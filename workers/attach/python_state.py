"""Puts back whatever of the script's own a replay changed: globals, closures, class attributes and objects.

It goes by what the model's code names, so it leaves alone what the script's other threads work on.
"""

import copy
import io
import itertools
import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..runtime.libraries import is_a_librarys
from ..runtime.module_state import GENERATORS, generator_state, set_generator_state

_PLAIN = frozenset((type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device))
_MOST_OBJECTS, _MOST_ITEMS, _MOST_FOLLOWED, _LARGEST_ARRAY = 50_000, 1_000_000, 256, 2**20
_OF_THE_REPLAY = ("_parameters", "_buffers", "_modules")
_MISSING = object()


@contextmanager
def preserved(model: nn.Module, others: Iterable[Any], muted: Callable[[Any], Any]) -> Iterator[None]:
    """`model` is the replay's copy, and `others` what else it calls. `muted` stands in for an open file."""
    with ExitStack() as undo:
        walk = _Walk(undo, muted, model.modules())
        for module in model.modules():
            walk.add(type(module))
            for key, value in vars(module).items():
                if isinstance(value, io.IOBase):
                    walk.keep_name(vars(module), key)
                elif key.startswith("_forward") and isinstance(value, dict):  # hooks, to which a replay adds
                    walk.add(*value.values())
                elif (
                    key not in _OF_THE_REPLAY
                    and not key.startswith("_backward")
                    and not torch.is_tensor(value)
                ):
                    walk.add(value)
        walk.add(*others)
        walk.run()
        yield


class _Walk:
    def __init__(self, undo: ExitStack, muted: Callable[[Any], Any], known: Iterable[Any]) -> None:
        self._undo, self._muted = undo, muted
        self._waiting: deque[Any] = deque()
        self._seen: dict[Any, Any] = {id(value): value for value in known}

    def add(self, *values: Any) -> None:
        for value in values:
            if type(value) not in _PLAIN and id(value) not in self._seen and len(self._seen) < _MOST_OBJECTS:
                self._seen[id(value)] = value
                self._waiting.append(value)

    def run(self) -> None:
        while self._waiting:
            self._keep(self._waiting.popleft())

    def keep_name(self, table: dict[str, Any], name: str) -> None:
        if (id(table), name) in self._seen:
            return
        self._seen[id(table), name] = value = table.get(name, _MISSING)
        self._undo.callback(_put_back, table, name, value)
        if (stand_in := self._stand_in(value)) is not value:
            table[name] = stand_in
        self.add(value)

    def _stand_in(self, value: Any) -> Any:
        """For what cannot be rewound."""
        if isinstance(value, io.IOBase) and not value.closed and value.writable():
            return self._muted(value)
        if isinstance(value, itertools.count | type(iter([])) | type(iter(range(0)))):
            with suppress(TypeError):
                return copy.copy(value)
        return value

    def _keep(self, value: Any) -> None:
        kind = type(value)  # not isinstance, which would wake a lazy proxy
        if issubclass(kind, FunctionType):
            self._keep_function(value)
        elif issubclass(kind, MethodType | staticmethod | classmethod):
            self.add(value.__func__, getattr(value, "__self__", None))
        elif issubclass(kind, partial):
            self.add(value.func, value.args, value.keywords)
        elif issubclass(kind, property):
            self.add(value.fget)
        elif issubclass(kind, type):
            self._keep_class(value)
        elif issubclass(kind, Tensor | np.ndarray):
            self._keep_array(value)
        elif issubclass(kind, GENERATORS) and not issubclass(kind, random.SystemRandom):
            self._undo.callback(set_generator_state, value, generator_state(value))
        elif issubclass(kind, dict | list | set | deque | tuple) and len(value) <= _MOST_ITEMS:
            self._keep_container(value)
        elif issubclass(kind, SimpleNamespace | Namespace | nn.Module) or _is_hers(kind):
            self.add(kind)
            if (attributes := getattr(value, "__dict__", None)) is not None:
                self._undo.callback(_refill, attributes, dict(attributes))
                for name in list(attributes):
                    self.keep_name(attributes, name)

    def _keep_function(self, function: FunctionType) -> None:
        self.add(getattr(function, "__wrapped__", None))
        if is_a_librarys(function.__code__.co_filename):
            return
        names = set(_names_in(function.__code__))
        for name in names:
            module = function.__globals__.get(name)
            if type(module) is ModuleType and _is_her_module(module):
                for inner in names & vars(module).keys():
                    self.keep_name(vars(module), inner)
            self.keep_name(function.__globals__, name)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # an empty one
                self._undo.callback(setattr, cell, "cell_contents", value := cell.cell_contents)
                cell.cell_contents = self._stand_in(value)
                self.add(value)
        self.add(function.__defaults__, function.__kwdefaults__, vars(function))

    def _keep_class(self, kind: type) -> None:
        if not _is_hers(kind):
            return
        before = dict(vars(kind))

        def put_back() -> None:
            for name in vars(kind).keys() - before.keys():
                delattr(kind, name)
            for name, value in before.items():
                if vars(kind).get(name, _MISSING) is not value:
                    setattr(kind, name, value)

        self._undo.callback(put_back)
        self.add(*kind.__bases__, *(value for name, value in before.items() if name != "__init__"))

    def _keep_container(self, container: Any) -> None:
        items = list(container.items() if isinstance(container, dict) else container)
        if not isinstance(container, tuple):
            self._undo.callback(_refill, container, dict(items) if isinstance(container, dict) else items)
        if len(items) <= _MOST_FOLLOWED:
            self.add(*(container.values() if isinstance(container, dict) else items))

    def _keep_array(self, array: Any) -> None:
        if isinstance(array, np.ndarray):
            if array.size <= _LARGEST_ARRAY and array.flags.writeable:
                self._undo.callback(np.copyto, array, array.copy())
        elif array.requires_grad and array.is_leaf:  # a replay's backward pass would add to its gradient
            self._undo.callback(setattr, array, "grad", array.grad)
            array.grad = None
        elif type(array) is Tensor and array.layout == torch.strided and not array.is_inference():
            if array.is_meta or array.requires_grad or array.numel() > _LARGEST_ARRAY:
                return
            self._undo.callback(_refill_tensor, array, array.to("cpu", copy=True))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_hers(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or module is None or _is_her_module(module)


def _is_her_module(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    return isinstance(file, str) and not is_a_librarys(file)


def _put_back(table: dict[str, Any], name: str, value: Any) -> None:
    if value is _MISSING:
        table.pop(name, None)
    elif table.get(name) is not value:
        table[name] = value


def _refill(container: Any, before: Any) -> None:
    def members(items: Any) -> list[int]:
        return [*map(id, items), *(map(id, items.values()) if isinstance(items, dict) else ())]

    if members(container) != members(before):
        container.clear()
        if isinstance(container, dict):
            for key, value in before.items():  # as a Counter's `update` adds
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(before)


def _refill_tensor(tensor: Tensor, before: Tensor) -> None:
    if tensor.shape == before.shape and not torch.equal(tensor.cpu(), before):
        tensor.data.copy_(before)
