"""Pickles a user's objects for another process, with the code that it could not import."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import PathFinder
from operator import methodcaller
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any

import cloudpickle
import torch

from .libraries import is_a_librarys

_OWN_PACKAGE = __name__.partition(".")[0]


class Pickler(cloudpickle.CloudPickler):
    @classmethod
    def write(cls, value: Any, path: Path) -> None:
        """For `torch.load`, which can map its tensors."""
        torch.save(value, path, pickle_module=SimpleNamespace(__name__="cloudpickle", Pickler=cls))

    def reducer_override(self, value: Any) -> Any:
        return _keeping_its_file(value) if isinstance(value, CodeType) else super().reducer_override(value)


def _keeping_its_file(code: CodeType) -> Any:
    """From 3.1.3 on, cloudpickle drops the name of the file, which a fault's source line needs."""
    make, arguments = cloudpickle.CloudPickler.dispatch_table[CodeType](code)
    pickled = make(*arguments)
    if pickled.co_filename == code.co_filename:
        return NotImplemented
    return methodcaller("replace", co_filename=code.co_filename), (pickled,)


def is_the_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    if not isinstance(file, str) or module == "__main__" or module.partition(".")[0] == _OWN_PACKAGE:
        return False
    return file.endswith(".py") and not is_a_librarys(file)


def can_be_found(module: str, paths: list[str] | None = None) -> bool:
    """By the path, or by the finder of an editable install. pytest's own finder is not in a trial."""
    package = module.partition(".")[0]
    editable = [finder for finder in sys.meta_path if "editable" in getattr(finder, "__name__", "").lower()]
    return bool(PathFinder.find_spec(package, paths)) or any(f.find_spec(package, None) for f in editable)


@contextmanager
def by_value(modules: Iterable[str]) -> Iterator[None]:
    with ExitStack() as registered:
        for name in set(modules) - set(cloudpickle.list_registry_pickle_by_value()):
            if sys.modules[name].__name__ == name:
                cloudpickle.register_pickle_by_value(sys.modules[name])
                registered.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield
