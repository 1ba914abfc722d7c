"""A stand-in for the user's folders, for where no overlay can be had. It guards nothing: the wall does.

It mirrors absolute paths. Near the script, folders are real and small files are copies. All else is a link to
the original, which can be read but not written, and which becomes a copy when Python is about to write to it.
"""

import os
import re
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..tap.patches import Patches

_MOST_ENTRIES, _LARGEST_COPY, _MOST_COPIED = 20_000, 2**22, 2**27
_NAMES_A_FOLDER = re.compile(r"(^|_)(HOME|CACHE|DIR|ROOT|PWD)$")
_READ_FOLDERS_ON_IMPORT = ("huggingface_hub", "transformers")
_NO_FILES = (Path("/proc"), Path("/sys"), Path("/dev/pts"))
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_CHANGES_A_FOLDER = {
    "os.mkdir": 1,
    "os.remove": 1,
    "os.rmdir": 1,
    "os.rename": 2,
    "os.symlink": 2,
    "os.link": 2,
}


class Mirror:
    def __init__(self, root: Path, places: Sequence[Path], ours: Sequence[Path]) -> None:
        """Moves this process into it. The first of the `places` is the working folder."""
        self._root, self._places, self._ours, self._busy = root, places, ours, False
        for place in places:
            self._unfold(place)
        os.chdir(self._inside(places[0]))
        self._move_the_environment()
        sys.addaudithook(self._before)
        Patches({"torch.save": self._preparing}).apply()

    def moved(self, word: str) -> str:
        """An absolute path, alone or after `=`, as it is in the mirror."""
        flag, sign, value = word.rpartition("=")
        parts = Path(value).parts
        if parts[:1] != ("/",) or len(parts) < 2 or not os.path.isdir(Path(*parts[:2])):  # noqa: PTH112
            return word
        return f"{flag}{sign}{self._root}{value}"

    def _inside(self, original: Path) -> Path:
        return self._root / original.relative_to("/")

    def fill(self) -> None:
        """For native writers and other programs, of which nothing is heard beforehand."""
        waiting, seen, entries, copied = deque(self._places), set(), 0, 0
        while waiting and (entries < _MOST_ENTRIES or waiting[0] in self._places):
            folder = waiting.popleft()
            if folder in seen or any(map(folder.is_relative_to, (*self._ours, *_NO_FILES))):
                continue
            seen.add(folder)
            self._unfold(folder)
            for name in os.listdir(self._inside(folder))[:_MOST_ENTRIES]:  # noqa: PTH208
                entries += 1
                with suppress(OSError):
                    original = Path(os.path.realpath(folder / name))
                    if original.is_dir() and not name.startswith("."):
                        waiting.append(original)
                    elif original.is_file() and original.stat().st_size <= _LARGEST_COPY:
                        copied += original.stat().st_size
                        if copied <= _MOST_COPIED or original.suffix == ".py":
                            self._copy(original)

    def _unfold(self, folder: Path) -> None:
        """Makes its mirror a real folder, full of links."""
        inside = self._inside(folder)
        if folder.name:
            self._unfold(folder.parent)
        if inside.is_dir() and not inside.is_symlink():
            return
        inside.unlink(missing_ok=True)
        inside.mkdir()
        with suppress(OSError):  # a folder that may be entered, but not listed
            for entry in folder.iterdir():
                # The user's own links lead on within the mirror, so that both names show what is written.
                target = self._inside(Path(os.path.realpath(entry))) if entry.is_symlink() else entry
                (inside / entry.name).symlink_to(target)

    def _copy(self, original: Path, with_content: bool = True) -> None:
        self._unfold(original.parent)
        inside = self._inside(original)
        if inside.is_symlink():
            inside.unlink()
            os.close(os.open(inside, os.O_CREAT | os.O_WRONLY, original.stat().st_mode | 0o600))
            if with_content:
                shutil.copyfile(original, inside)

    def _move_the_environment(self) -> None:
        """Caches, such as the hub's, go by these. A library that was imported already has read them."""
        folders = {name: value for name, value in os.environ.items() if _NAMES_A_FOLDER.search(name)}
        os.environ.setdefault("PYTHONUSERBASE", os.path.expanduser("~/.local"))  # noqa: PTH111
        os.environ.update({name: self.moved(value) for name, value in folders.items()})
        os.environ["TMPDIR"] = tempfile.tempdir = str(self._root.with_name("tmp"))
        Path(tempfile.tempdir).mkdir()
        for name, module in list(sys.modules.items()):
            if name.startswith(_READ_FOLDERS_ON_IMPORT):
                for key, value in list(vars(module).items()):
                    if key.isupper() and isinstance(value, str) and key.startswith("HF_"):
                        setattr(module, key, self.moved(value))

    def _preparing(self, save: Any) -> Any:
        def save_in_the_mirror(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            self._prepare(f, whole=False, follow=True)
            save(obj, f, *args, **kwargs)

        return save_in_the_mirror

    def _before(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & _WRITING:
            self._prepare(arguments[0], whole=not arguments[2] & os.O_TRUNC, follow=True)
        elif event in ("sqlite3.connect", "os.truncate"):
            self._prepare(arguments[0], whole=True, follow=True)
        elif event == "shutil.rmtree":
            self._prepare(arguments[0], whole=True, follow=False, tree=True)
        elif event in _CHANGES_A_FOLDER:
            for path in arguments[: _CHANGES_A_FOLDER[event]]:
                self._prepare(path, whole=False, follow=False)

    def _prepare(self, name: Any, whole: bool, follow: bool, tree: bool = False) -> None:
        """Gives the mirror its own copy of what is about to be changed. At worst, the wall then refuses."""
        if self._busy or not isinstance(name, str | bytes | os.PathLike):
            return
        self._busy = True
        try:
            with suppress(OSError, ValueError):
                path = Path(os.path.abspath(os.fsdecode(name)))  # noqa: PTH100
                if path.is_relative_to(self._root):
                    self._own(path, whole, follow, tree)
        finally:
            self._busy = False

    def _own(self, path: Path, whole: bool, follow: bool, tree: bool) -> None:
        folder, target = Path(os.path.realpath(path.parent)), Path(os.path.realpath(path))
        if not folder.is_relative_to(self._root) and folder.is_dir():
            self._unfold(folder)
        if target.is_relative_to(self._root):
            return
        if follow and target.is_file():
            self._copy(target, with_content=whole)
        elif tree and target.is_dir():
            self._unfold(target)
