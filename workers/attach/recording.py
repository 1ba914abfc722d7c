"""Stores what was taken from a script, so that trials in other processes need not run it again."""

import io
import queue
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from ..runtime import pickling
from .script_recipe import Taken

_PROTOCOL = 4
Patch = tuple[Any, str, Any]  # a library's module or class, a name in it, and what the script put there


def save(taken: Taken, path: Path, import_paths: list[str]) -> None:
    """Code that `import_paths` do not lead to goes along, as importing it might run the script's start-up."""
    copies = {id(live): taken.model.get_submodule(name) for live, name in taken.setting.names.items()}
    weights = {id(live): taken.model.get_parameter(name) for live, name in taken.setting.weights.items()}
    in_place_of: dict[int, Any] = copies | weights

    class Pickler(pickling.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if id(value) in in_place_of:
                return _the_same, (in_place_of[id(value)],)
            if isinstance(value, io.TextIOWrapper) and value not in (sys.stdout, sys.stderr):
                return Absent, ()
            reduced = super().reducer_override(value)
            known = isinstance(value, type | FunctionType) or type(value) in self.dispatch_table
            return _reduced(value) if reduced is NotImplemented and not known else reduced

    own = [name for name in list(sys.modules) if pickling.is_the_users(name)]
    # Earlier calls first, or a long chain of them would be pickled by recursion.
    calls = [call for step in taken.steps for tape in step.tapes for call in tape.calls]
    with pickling.by_value(name for name in own if not pickling.can_be_found(name, import_paths)):
        content = _Calling(_extend_path, sys.path), list(_patches(taken.model)), taken.model, calls, taken
        Pickler.write(content, path)


def load(path: Path) -> Taken:
    _, patches, *_, taken = torch.load(path, map_location="cpu", weights_only=False, mmap=True)
    for owner, name, value in patches:
        if vars(owner).get(name) is not value:
            setattr(owner, name, value)
    return taken


def _patches(model: nn.Module) -> Iterator[Patch]:
    """Functions of another package in the libraries that make the model, such as a faster attention."""
    classes = {kind for module in model.modules() for kind in type(module).__mro__[:-2]}
    installed = [kind for kind in classes if not _is_own(kind.__module__)]
    for owner in {*installed, *(sys.modules[kind.__module__] for kind in installed), nn.functional}:
        package = (owner.__name__ if isinstance(owner, ModuleType) else owner.__module__).partition(".")[0]
        for name, value in vars(owner).items():
            home = value.__globals__.get("__name__", "") if isinstance(value, FunctionType) else package
            if home.partition(".")[0] not in (package, "torch", *sys.stdlib_module_names):
                yield owner, name, value


def _is_own(module: str) -> bool:
    return module == "__main__" or module not in sys.modules or pickling.is_the_users(module)


def _reduced(value: Any) -> Any:
    """A model may hold a logger, a lock or an open file, which a trial can do without."""
    if isinstance(value, torch.jit.ScriptFunction | torch.jit.ScriptModule):
        return _scripted, (value.save_to_buffer(_extra_files={}),)
    if isinstance(value, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        return _operator, (str(value),)
    if isinstance(value, weakref.ref) and value() is not None:
        return weakref.ref, (value(),)
    if isinstance(value, torch.Tensor):
        return NotImplemented
    if not isinstance(value, threading.Thread | queue.Queue):
        with suppress(Exception):
            value.__reduce_ex__(_PROTOCOL)
            return NotImplemented
    if isinstance(value, nn.Module):  # a parametrised one refuses
        return object.__new__, (type(value),), vars(value)
    return Absent, ()


class Absent:
    """Stands for what belonged to the script's process. It takes any call, and does nothing."""

    def __getattr__(self, name: str) -> "Absent":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "Absent":
        return self

    def __enter__(self) -> "Absent":
        return self

    def __exit__(self, *details: Any) -> None:
        pass


class _Calling:
    """Makes the call as it is unpickled, and so before what follows it."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


def _extend_path(paths: list[str]) -> None:
    sys.path += [path for path in paths if path not in sys.path]


def _the_same(value: Any) -> Any:
    return value


def _scripted(saved: bytes) -> Any:
    return torch.jit.load(io.BytesIO(saved), map_location="cpu")


def _operator(name: str) -> Any:
    return attrgetter(name)(torch.ops)
