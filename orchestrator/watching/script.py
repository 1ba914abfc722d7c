"""Runs a training script under a session."""

import sys
from pathlib import Path
from types import ModuleType

from ..errors import FAILED, INTERRUPTED, NOT_STABLE, InputError
from ..recipes.catalog import SCRIPT_PREFIX
from ..workers.attach.scripts import once_imported, run_script
from .session import Session


class _Stopped(BaseException):
    """No Exception, so that a loop which passes over bad batches does not pass over this."""


def watch_script(script: str, arguments: list[str], out: Path | None, on_fault: str, wandb: bool) -> int:
    """Returns the script's exit code, or 3 if it was stopped at a fault."""
    path = Path(script)
    if not path.is_file():
        hint = " Name the script itself, as in `orchestrate watch train.py`." if "python" in path.name else ""
        raise InputError(f"{script}: no such script.{hint}")
    session = Session(script, f"{SCRIPT_PREFIX}{path.absolute()}", arguments, out, on_fault, wandb)

    def attach(torch: ModuleType) -> None:
        try:
            session.attach(lambda fault: _Stopped())
        except Exception as error:
            session.tell(f"The script runs unwatched. {type(error).__name__}: {error}")

    ended_by: BaseException | None = None
    try:
        # Not sooner: a script may set variables that torch reads as it is imported, such as its threads.
        with once_imported("torch", attach):
            run_script(path, arguments)
    except BaseException as error:
        ended_by = error
    code = NOT_STABLE if session.stopped_it else _exit_code(ended_by, path)
    session.close(ended_by if code not in (0, INTERRUPTED) and not session.stopped_it else None)
    return code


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
