"""Denies every write outside some folders. Needs no privilege, but Linux 5.13."""

import errno
import os
import platform
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

from . import kernel

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF << 4, 1 << 13, 1 << 14
_SHARED_MEMORY = Path("/dev/shm")  # a DataLoader's workers cannot do without it

# Landlock does not guard a file's mode, owner, times or extended attributes.
_NEWER_SETTERS = (452, 463, 466, 469)  # fchmodat2, setxattrat, removexattrat, file_setattr
_SETTERS = {
    "x86_64": (90, 91, 92, 93, 94, 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 268, 280),
    "aarch64": (5, 6, 7, 14, 15, 16, 52, 53, 54, 55, 88),
}
_TRUNCATE_BY_PATH = {"x86_64": 76, "aarch64": 45}  # nor this, before Linux 6.2


def available() -> bool:
    return sys.platform == "linux" and platform.machine() in _SETTERS and _version() > 0


def leaves_open(path: Path) -> bool:
    return path.is_relative_to(_SHARED_MEMORY)


def enter(writable: Sequence[Path]) -> None:
    version, machine = _version(), platform.machine()
    contents = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    every_right = contents | _REMOVE_AND_MAKE | (_REFER if version >= 2 else 0)
    ruleset = kernel.call("syscall", _CREATE_RULESET, struct.pack("Q", every_right), 8, 0)
    rights = dict.fromkeys([*writable, _SHARED_MEMORY], every_right)
    rights |= dict.fromkeys([Path("/dev"), Path("/proc")], contents)  # a GPU's driver writes to both
    for folder, allowed in rights.items():
        if folder.is_dir():
            descriptor = os.open(folder, os.O_PATH)
            kernel.call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, descriptor), 0)
            os.close(descriptor)
    # They succeed, as copying a file sets the copy's mode.
    unrun = dict.fromkeys([*_SETTERS[machine], *_NEWER_SETTERS], 0)
    kernel.answer_unrun(unrun | ({} if version >= 3 else {_TRUNCATE_BY_PATH[machine]: errno.EACCES}))
    kernel.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _version() -> int:
    try:
        return kernel.call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0
