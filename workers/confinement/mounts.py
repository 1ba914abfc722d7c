"""Gives this process mounts of its own, all read-only, under overlays that take what it writes."""

import errno
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from . import kernel

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 4096, 16384, 1 << 18
_KEPT_FLAGS = {"nosuid": 2, "nodev": 4, "noexec": 8}  # a user namespace may not drop them
_KERNELS_OWN = (Path("/proc"), Path("/sys"), Path("/dev"))
_SHARED_MEMORY = Path("/dev/shm")
_OUT_OF_REACH = (errno.EACCES, errno.ENOENT, errno.ENOTDIR, errno.ESTALE, errno.ENOTCONN, errno.EINVAL)
_MOST_SIBLINGS, _MOST_FOLDERS = 64, 5000


def available() -> bool:
    """Tried in a child, as a namespace cannot be left, and some systems grant one but no mount in it."""
    if sys.platform != "linux":
        return False
    child = os.fork()
    if not child:
        try:
            _unshare()
            _make_read_only(_mounts())
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def enter(layers: Path, places: Sequence[Path], writable: Sequence[Path]) -> bool:
    """Returns whether the first of the `places`, the working folder, can be written to as before."""
    privileged = _unshare()
    mounts, kept = _mounts(), {}
    fits = privileged or _is_ours(places[0])
    for folder in writable:
        _mount(folder, folder, _BIND | _RECURSIVE)
        kept[folder] = _handle(folder)
    layers.mkdir()
    store = _handle(layers)
    _make_read_only({point: flags for point, flags in mounts.items() if point not in kept})
    likely = [*places, Path(os.path.realpath(os.path.expanduser("~")))]  # noqa: PTH111
    roots = list(_without_mounts_inside(Path("/"), list(mounts), likely))
    overlaid = [
        root
        for number, root in enumerate([*roots, *({_SHARED_MEMORY} - {*writable})])
        if _overlay(root, store / str(number), likely, privileged)
    ]
    for folder, handle in kept.items():  # which an overlay has covered
        _mount(handle, folder, _BIND | _RECURSIVE)
    os.chdir(places[0])
    return any(map(places[0].is_relative_to, overlaid)) and fits


def _unshare() -> bool:
    """Returns whether it needed no user namespace, in which only the user's own files can be overlaid."""
    user, group = os.geteuid(), os.getegid()
    try:
        kernel.call("unshare", _NEW_MOUNTS)
        privileged = True
    except PermissionError:
        kernel.call("unshare", _NEW_USER | _NEW_MOUNTS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        privileged = False
    _mount("none", Path("/"), _RECURSIVE | _PRIVATE)  # or the rest of the machine would get our mounts too
    return privileged


def _mounts() -> dict[Path, list[str]]:
    """Each mount point, with the flags of its topmost mount."""
    found = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        point, flags = line.split(b" ")[4:6]
        point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), point)
        found[Path(os.fsdecode(point))] = flags.decode().split(",")
    return found


def _make_read_only(mounts: dict[Path, list[str]]) -> None:
    for point, flags in mounts.items():
        if "ro" in flags or (point != _SHARED_MEMORY and any(map(point.is_relative_to, _KERNELS_OWN))):
            continue
        kept = sum(value for name, value in _KEPT_FLAGS.items() if name in flags)
        try:
            _mount("none", point, _REMOUNT | _BIND | _READ_ONLY | kept)
        except OSError as error:
            # One that a later mount hides, or that we may not enter, is out of a script's reach as well.
            if error.errno not in _OUT_OF_REACH or (os.access(point, os.X_OK) and point.is_mount()):
                raise


def _without_mounts_inside(folder: Path, points: list[Path], likely: list[Path]) -> Iterator[Path]:
    """The largest folders that an overlay can cover, as it shows only one file system."""
    if folder in _KERNELS_OWN:
        return
    inside = [point for point in points if point != folder and point.is_relative_to(folder)]
    if not inside:
        yield folder
        return
    depth = len(folder.parts)
    children = {folder / path.parts[depth] for path in likely if folder in path.parents}
    with suppress(OSError), os.scandir(folder) as entries:
        found = (Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False))
        children.update(islice(found, _MOST_SIBLINGS))
    for child in sorted(children):
        yield from _without_mounts_inside(child, inside, likely)


def _overlay(root: Path, layer: Path, likely: list[Path], privileged: bool) -> bool:
    """Returns whether it could be mounted. If not, the folder stays read-only."""
    upper, work = layer / "upper", layer / "work"
    try:
        work.mkdir(parents=True)
        upper.mkdir()
        upper.chmod(root.stat().st_mode | 0o700)
        if not privileged:
            for folder in _of_others(root, likely):
                (upper / folder.relative_to(root)).mkdir(parents=True, exist_ok=True)
        lower = _handle(root)
        extras = "redirect_dir=on" if privileged else "userxattr"
        try:
            _mount("overlay", root, 0, f"lowerdir={lower},upperdir={upper},workdir={work},{extras}")
        finally:
            os.close(int(lower.name))
    except OSError:
        return False
    finally:
        with suppress(OSError):
            (work / "work").chmod(0o700)  # the kernel leaves it so that not even its owner could remove it
    return True


def _of_others(root: Path, likely: list[Path]) -> Iterator[Path]:
    """An overlay cannot copy up another's folder, such as /scratch/team, so it is given one ready-made."""
    for place in likely:
        if place.is_relative_to(root):
            yield place
    if likely[0].is_relative_to(root):
        below = (Path(folder) for folder, _, _ in islice(os.walk(likely[0]), _MOST_FOLDERS))
        yield from (folder for folder in below if not _is_ours(folder))


def _is_ours(path: Path) -> bool:
    status = path.stat()
    return (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid())


def _handle(folder: Path) -> Path:
    """A name that still leads there under later mounts, and that has no comma to upset their options."""
    return Path(f"/proc/self/fd/{os.open(folder, os.O_PATH)}")


def _mount(source: str | Path, target: Path, flags: int, options: str = "") -> None:
    kind = b"overlay" if options else None
    kernel.call("mount", os.fsencode(source), os.fsencode(target), kind, flags, os.fsencode(options) or None)
