"""Notes the files that a user's recipe opens by itself, as a stored result is stale once one has changed."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from ..schema.file_marks import mark_of

_MOST_FILES = 64
_NO_DATA = (sys.prefix, sys.base_prefix, "/proc/", "/sys/", "/dev/", "/etc/", "/usr/")
_opened: list[dict[str, bool]] = []  # by path, whether it was only read


@contextmanager
def noting_files_read(marks: dict[str, str]) -> Iterator[None]:
    _install_the_hook()
    opened: dict[str, bool] = {}
    _opened.append(opened)
    try:
        yield
    finally:
        _opened.pop()
        marks.update(
            {path: mark for path, only_read in opened.items() if only_read and (mark := mark_of(path))}
        )


@cache
def _install_the_hook() -> None:
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _opened and isinstance(arguments[0], str | os.PathLike):
        path, opened = os.path.abspath(os.fsdecode(arguments[0])), _opened[-1]  # noqa: PTH100
        is_data = not (path.startswith(_NO_DATA) or path.endswith((".py", ".pyc")) or "-packages/" in path)
        if path in opened or (is_data and len(opened) < _MOST_FILES):
            opened[path] = opened.get(path, True) and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
