"""Ends the publishing process together with wandb's own, which sits in a session apart."""

import os
from contextlib import suppress

import psutil


def kill_tree(pid: int) -> None:
    """`pid` may be the caller's own, which is why it goes last."""
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        if pid != os.getpid():
            root.suspend()  # or it could start another child after they were listed
        for process in [*root.children(recursive=True), root]:
            with suppress(psutil.Error):
                process.kill()
