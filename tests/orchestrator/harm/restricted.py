"""`restricted.py USER WITHOUT COMMAND...` runs a command as that user, on a kernel that lacks those means."""

import errno
import os
import platform
import sys
import tempfile
from pathlib import Path

from orchestrator.workers.confinement import kernel

UNSHARE = {"x86_64": 272, "aarch64": 97}[platform.machine()]
MEANS = {"namespaces": {UNSHARE: errno.EPERM}, "landlock": {444: errno.ENOSYS}}
NEW_MOUNTS, BIND, PRIVATE = 0x20000, 4096 | 16384, 16384 | 1 << 18


def open_the_way_to(paths):
    """They may lie in a folder that only root can enter. Only this process sees the change."""
    kernel.call("unshare", NEW_MOUNTS)
    kernel.call("mount", b"none", b"/", None, PRIVATE, None)
    handles = {path: os.open(path, os.O_PATH) for path in paths}
    for path, handle in handles.items():
        for closed in reversed(path.parents):
            if closed.exists() and not closed.stat().st_mode & 0o001:
                kernel.call("mount", b"tmpfs", bytes(closed), b"tmpfs", 0, b"mode=755")
        if not path.exists():
            path.mkdir(parents=True)
            kernel.call("mount", f"/proc/self/fd/{handle}".encode(), bytes(path), None, BIND, None)


user, without, *command = sys.argv[1:]
if int(user) != os.geteuid():
    open_the_way_to({Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[3], Path.cwd().parent})
    os.setgroups([])
    os.setgid(int(user))
    os.setuid(int(user))
    os.environ["USER"] = "someone"
    assert os.access(tempfile.gettempdir(), os.W_OK)
kernel.answer_unrun({call: error for name in without.split() for call, error in MEANS[name].items()})
os.execv(command[0], command)
