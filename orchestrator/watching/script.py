"""Runs a training script under a session."""

import sys
import threading
from pathlib import Path
from types import ModuleType

from ..errors import FAILED, INTERRUPTED, NOT_STABLE, InputError
from ..recipes.catalog import SCRIPT_PREFIX
from ..workers.attach.scripts import once_imported, run_script
from . import children
from .options import Options
from .session import Session, Stopped


def watch_script(script: str, arguments: list[str], out: Path | None, options: Options) -> int:
    """Returns the script's exit code, or 3 if it was stopped at a fault."""
    path = Path(script)
    if not path.is_file():
        hint = " Name the script itself, as in `orchestrate watch train.py`." if "python" in path.name else ""
        raise InputError(f"{script}: no such script.{hint}")
    recipe = f"{SCRIPT_PREFIX}{path.absolute()}"
    session = Session(script, recipe, arguments, out, options)

    def attach(torch: ModuleType) -> None:
        try:
            session.attach(lambda why: Stopped(NOT_STABLE))
        except Exception as error:
            session.tell(f"The script runs unwatched. {type(error).__name__}: {error}")

    ended_by: BaseException | None = None
    others = set(threading.enumerate())
    try:
        # Not sooner: a script may set variables that torch reads as it is imported, such as its threads.
        with (
            once_imported("torch", attach),
            children.following(script, recipe, session.folder, options),
        ):
            run_script(path, arguments)
            _await_its_threads(others)
    except BaseException as error:
        ended_by = error
    code = NOT_STABLE if session.stopped_it else _exit_code(ended_by, path)
    session.close(ended_by if code and not session.stopped_it else None)
    return NOT_STABLE if session.stopped_it else code


def _await_its_threads(others: set[threading.Thread]) -> None:
    """One of its own may still be training. A library's may end only with Python."""
    for thread in set(threading.enumerate()) - others:
        work = getattr(thread, "_target", None) or type(thread)
        if not thread.daemon and getattr(work, "__module__", None) == "__main__":
            thread.join()


def _exit_code(error: BaseException | None, script: Path) -> int:
    """Also prints what Python would."""
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return FAILED
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename != str(script.absolute()):
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)
    return INTERRUPTED if isinstance(error, KeyboardInterrupt) else FAILED
