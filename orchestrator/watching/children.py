"""Follows the processes that a watched script starts, whether by a fork or as a new Python."""

import atexit
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..errors import NOT_STABLE
from ..workers.attach.scripts import once_imported
from .options import Options

_SETTINGS, _PREFIX = "ORCHESTRATE_WATCHED", "ORCHESTRATE_WATCHED_PREFIX"
_STARTUP = str(Path(__file__).with_name("startup"))
_for_good = ExitStack()


@contextmanager
def following(name: str, recipe: str, folder: Path, options: Options) -> Iterator[None]:
    path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    settings = json.dumps([name, recipe, str(folder), vars(options)])
    ours = {_SETTINGS: settings, _PREFIX: sys.prefix, "PYTHONPATH": path}
    before = {key: os.environ.get(key) for key in ours}
    os.environ.update(ours)
    try:
        yield
    finally:
        for key, value in before.items():
            os.environ.pop(key, None)
            os.environ.update({} if value is None else {key: value})


def watch_this_child() -> None:
    if _SETTINGS in os.environ:
        _for_good.close()
        _for_good.enter_context(once_imported("torch", _attach))


def _attach(torch: Any) -> None:
    """It writes and says nothing unless it trains, which most such processes never do."""
    from .session import Session, Stopped

    name, recipe, folder, options = json.loads(os.environ[_SETTINGS])
    session = Session(name, recipe, sys.argv, Path(folder), Options(**options), is_a_child=True)

    def close() -> None:
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        ended_well = session.stopped_it or (isinstance(error, SystemExit) and not error.code)
        session.close(None if ended_well else error)

    def close_with_the_process() -> None:
        """A child of `multiprocessing` ends without `atexit`, and forgets its first finalizers."""
        from multiprocessing.util import Finalize

        Finalize(None, close, exitpriority=100)

    atexit.register(close)
    session.on_first_step = close_with_the_process
    session.attach(lambda why: Stopped(NOT_STABLE))


def _after_a_fork() -> None:
    """A data loader's workers are many, and never train."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.data.dataloader":
        frame = frame.f_back
    if frame is None and "torch" in sys.modules and _SETTINGS in os.environ:
        from ..workers.attach.interception import leave_in_a_fork

        leave_in_a_fork()
        watch_this_child()


os.register_at_fork(after_in_child=_after_a_fork)
