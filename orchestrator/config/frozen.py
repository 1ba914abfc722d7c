"""Turns a model, batches and a loss that live in the caller's process into a recipe on disk.

Trials run in processes of their own, and `fix` perhaps days later, so both need them as files.
"""

import hashlib
import linecache
import sys
import traceback
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

from ..errors import InputError
from ..workers.runtime import pickling
from .sources import uninstalled_paths

_RECIPE = '''"""Written by orchestrator.check: the objects that it was given, as a recipe."""

import linecache
import sys
from pathlib import Path

import torch

sys.path += [path for path in {paths!r} if path not in sys.path]
linecache.cache.update({cells!r})
{imports}

def _read():
    file = Path(__file__).with_name({file!r})
    return torch.load(file, map_location="cpu", weights_only=False, mmap=True)


_given = _read()


def build():
    return _read()["model"] if isinstance(_given["model"], torch.nn.Module) else _given["model"]()


def batches():
    return _given["batches"]() if callable(_given["batches"]) else _given["batches"]


def loss(model, batch):
    return _given["loss"](model, batch)


if _given["optimizer"]:

    def optimizer(parameters):
        return _given["optimizer"](parameters)
'''


def require_usable(model: Any, batches: Any, loss: Any, optimizer: Any) -> None:
    if not callable(model):
        raise InputError(f"model must be a module or a function that builds one, not {type(model).__name__}.")
    if isinstance(batches, torch.Tensor | dict | str) or not (
        callable(batches) or hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")
    ):
        raise InputError(
            f"batches must be an iterable of batches or a function that returns one, not "
            f"{type(batches).__name__}. Put a single batch in a list."
        )
    if not callable(loss) or isinstance(loss, torch.nn.modules.loss._Loss):
        raise InputError(
            "loss must be a function of (model, batch), such as lambda m, b: criterion(m(b[0]), b[1])."
        )
    if optimizer is not None and not callable(optimizer):
        raise InputError(
            "optimizer must be a function of the parameters, such as lambda p: torch.optim.SGD(p, 0.1)."
        )


def first_batches(batches: Iterator[Any], count: int) -> list[Any]:
    """Reads from an iterator, which cannot be stored. torch's random state stays as it was."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        return list(islice(batches, count))


def freeze(recipe: Path, **objects: Any) -> None:
    """Writes the recipe, and beside it the objects. It names their digest, so the trials' ids follow them."""
    stored = recipe.with_suffix(".pt")
    functions: list[FunctionType] = []
    modules: set[str] = set()

    class Pickler(pickling.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, FunctionType):
                functions.append(value)
            if isinstance(value, FunctionType | type | ModuleType):
                modules.add(value.__name__ if isinstance(value, ModuleType) else value.__module__)
            return super().reducer_override(value)

    by_value = _unimportable_modules()
    with pickling.by_value(by_value):
        try:
            Pickler.write(objects, stored)
        except Exception as error:
            raise InputError(
                f"The model, batches and loss go to other processes, but cannot be pickled: {error}. "
                "Pass functions that make them, and that use no open file, lock or generator from outside."
            ) from error
    with stored.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    stored = stored.replace(stored.with_name(f"{digest}.pt"))
    # As imports, so that the user's modules count towards the ids and go to a cluster like any recipe's.
    imported = sorted(name for name in modules - by_value if pickling.is_the_users(name))
    cells = {name: entry for function in functions for name, entry in _cell_of(function)}
    recipe.write_text(
        _RECIPE.format(
            paths=[str(path.absolute()) for path in (Path(), *uninstalled_paths())] if imported else [],
            cells=cells,
            imports="".join(f"import {name}\n" for name in imported),
            file=stored.name,
        ),
        encoding="utf-8",
    )


def _cell_of(function: FunctionType) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Yields the text of the notebook cell that defines it, so that a fault can quote its line."""
    name = function.__code__.co_filename
    if not Path(name).is_file() and (lines := linecache.getlines(name)):
        yield name, (0, None, lines, name)


def _unimportable_modules() -> set[str]:
    """Such as a test file: a module that is running now, or that `import` would not find again."""
    running = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())}
    own = filter(pickling.is_the_users, list(sys.modules))
    return {name for name in own if name in running or not pickling.can_be_found(name)}
