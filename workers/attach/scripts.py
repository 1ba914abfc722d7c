"""Runs a script as `python SCRIPT` would. Imports no torch, as a script may set up its environment first."""

import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any


def run_script(path: Path, arguments: Sequence[str]) -> None:
    argv, sys.argv = sys.argv, [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    try:
        runpy.run_path(str(path.absolute()), run_name="__main__")
    finally:
        sys.argv = argv


class _Finder:
    def __init__(self, name: str, context: Callable[[], AbstractContextManager[Any]]) -> None:
        self._name, self._context, self._searching = name, context, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_in_context(module: ModuleType) -> None:
            with self._context() if module.__name__ == name else nullcontext():  # a loader may be shared
                execute(module)

        spec.loader.exec_module = execute_in_context  # type: ignore[method-assign]
        return spec


@contextmanager
def around_import(name: str, context: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """If that module is imported meanwhile, its code runs inside `context()`."""
    finder = _Finder(name, context)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)


@contextmanager
def once_imported(name: str, change: Callable[[Any], None]) -> Iterator[None]:
    """Hands that module to `change`: at once, or else when it has been imported meanwhile."""

    @contextmanager
    def then_change() -> Iterator[None]:
        yield
        change(sys.modules[name])

    if name in sys.modules:
        change(sys.modules[name])
    with around_import(name, then_change):
        yield
