"""Has the kernel keep this process, and all that it starts, from changing any file that exists.

That takes a wall, which is read-only mounts or else Landlock, and somewhere else to write, which is overlays
or else a mirror of the working folder. Imports no torch.
"""

import errno
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

from ...errors import InputError
from . import landlock, mounts
from .mirror import Mirror

UNCONFINED = "ORCHESTRATE_UNCONFINED"


@dataclass(frozen=True)
class Confinement:
    mirror: Mirror | None  # without one, every path is where it always was

    def prepared(self, command: Sequence[str]) -> list[str]:
        """Makes ready for a script, and returns its command with paths that lead to where it may write."""
        if self.mirror is None:
            return list(command)
        self.mirror.fill()
        return list(map(self.mirror.moved, command))


_current: Confinement | None = None


def confine(scratch: Path, named: Sequence[str], shared: Sequence[Path] = ()) -> Confinement:
    """For good, so the process must have one thread. Raises InputError where the kernel offers no means.

    What is written lands in `scratch`, but for the `shared` folders, which are ours and stay as they are.
    `named` are the script and its arguments, which may be paths that it writes to.
    """
    global _current
    if _current is not None:
        return _current
    scratch.mkdir(parents=True)
    places, writable = _places(named), [scratch, *shared]
    if mounts.available():
        overlaid = mounts.enter(scratch / "layers", places, writable)
        mirror = None if overlaid else Mirror(scratch / "mirror", places, writable)
    elif landlock.available() and not any(map(landlock.leaves_open, [scratch, *places[:2]])):
        landlock.enter(writable)
        mirror = Mirror(scratch / "mirror", places, writable)
    elif os.environ.get(UNCONFINED) == "1":
        mirror = Mirror(scratch / "mirror", places, writable)
    else:
        raise InputError(
            f"{Path(named[0]).name} was not run, as nothing here could keep it from changing your files. "
            "That takes user namespaces (`unshare -Urm true` must work) or Landlock (Linux 5.13, and not in "
            "/dev/shm). Run it on such a machine, or under `orchestrate watch`, or write it as a recipe with "
            f"`orchestrate init`. On a machine whose files you can spare, set {UNCONFINED}=1."
        )
    os.rename, os.replace = _across_mounts(os.rename), _across_mounts(os.replace)
    _current = Confinement(mirror)
    return _current


def _places(named: Sequence[str]) -> list[Path]:
    """Where a script is likely to write: the working folder, its own, and what its arguments name."""
    paths = [Path(word.rpartition("=")[2]) for word in named[1:] if "\0" not in word]
    given = [path for path in paths if len(path.parts) > 1 and os.path.lexists(path.parts[0])]
    folders = (_nearest_folder(Path(os.path.realpath(path))) for path in given)
    return [Path.cwd(), Path(named[0]).resolve().parent, *(folder for folder in folders if folder.name)]


def _nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.isdir(folder))  # noqa: PTH112


def _across_mounts(rename: Callable[..., None]) -> Callable[..., None]:
    """An overlay refuses to rename a folder that it did not make, and each overlay is a mount of its own."""

    @wraps(rename)
    def move(src: Any, dst: Any, **descriptors: Any) -> None:
        try:
            rename(src, dst, **descriptors)
        except OSError as error:
            if error.errno != errno.EXDEV or descriptors or sys._getframe(1).f_globals is vars(shutil):
                raise
            if Path(os.fsdecode(dst)).is_dir():
                os.rmdir(dst)  # noqa: PTH106
            shutil.move(os.fsdecode(src), os.fsdecode(dst))

    return move
