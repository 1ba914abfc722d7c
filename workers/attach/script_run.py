"""Runs a script once for a whole check, in a process of its own that can harm nothing."""

import fcntl
import os
import re
import sys
import tempfile
import traceback
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

from ...errors import InputError
from ...recipes import catalog
from ..confinement import confine
from ..confinement.uploads import Uploads
from ..diagnosis import exceptions
from ..runtime import randomness
from ..schema.spec import Spec
from ..tap.patches import Patches
from .script_recipe import ScriptRecipe, Taken
from .scripts import once_imported, run_script
from .takeover import Taker

_DENIED = re.compile(r"Permission denied|Read-only file|readonly database|cannot be opened|Value too large")


def command_of(spec: Spec) -> list[str]:
    return [catalog.split_object(spec.recipe)[0], *spec.script_args]


def record(spec: Spec, steps: int, folder: Path) -> Path:
    """Returns its recording, made now unless another job made it. Raises InputError if it cannot."""
    path = folder / spec.recording
    refusal = path.with_suffix(".refused")
    with path.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (path.exists() or refusal.exists()):
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                sys.stdout.flush()
                if not (child := os.fork()):
                    _Run(spec, path, refusal).to_its_end(steps, Path(scratch, "script"))
                code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if not (path.exists() or refusal.exists()):
                how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
                raise _refused(spec, f"its process {how}")
    if refusal.exists():
        raise InputError(refusal.read_text(encoding="utf-8"))
    return path


def take_over(spec: Spec, path: Path) -> ScriptRecipe:
    """Raises InputError with the reason if the recording cannot be made a recipe."""
    from . import recording  # which needs cloudpickle

    try:
        taken = recording.load(path)
    except Exception as error:
        raise _refused(spec, f"its model cannot be loaded in a trial: {exceptions.summary(error)}") from None
    try:
        recipe = ScriptRecipe(Path(command_of(spec)[0]).name, taken, spec)
        recipe.verify(spec.world_size * spec.train.accumulate)
    except InputError as reason:
        raise _refused(spec, str(reason)) from None
    return recipe


def _refused(spec: Spec, reason: str) -> InputError:
    return InputError(
        f"{Path(command_of(spec)[0]).name} cannot be taken over: {reason}. "
        "Write it as a recipe, which `orchestrate init` starts, or run it under `orchestrate watch`."
    )


class _Run:
    """Lives in the script's process, and ends it as soon as there are steps enough."""

    def __init__(self, spec: Spec, path: Path, refusal: Path) -> None:
        self._spec, self._path, self._refusal = spec, path, refusal
        near = Path.cwd(), Path(command_of(spec)[0]).resolve().parent
        self._import_paths = [entry for entry in sys.path if entry and Path(entry).resolve() not in near]

    def to_its_end(self, steps: int, scratch: Path) -> NoReturn:
        try:
            self._run(steps, scratch)
        except InputError as error:
            self._end(error)
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def _run(self, steps: int, scratch: Path) -> NoReturn:
        confinement = confine(scratch, command_of(self._spec), [self._path.parent])
        script, *arguments = confinement.prepared(command_of(self._spec))
        self._uploads = uploads = Uploads()
        taker = Taker(steps, uploads.cut_off_programs, self._keep, self._refuse)
        Patches({"torch.compile": lambda _: _uncompiled}).apply()
        randomness.seed_host(0)
        try:
            with ExitStack() as stack:
                for module, change in uploads.changes().items():
                    stack.enter_context(once_imported(module, change))
                taker.interception.install()
                run_script(Path(script), arguments)
        except (Exception, SystemExit) as error:
            if not isinstance(error, SystemExit) or error.code:
                traceback.print_exc()
                self._refuse(self._why_it_failed(error, len(taker.steps), mirrored=bool(confinement.mirror)))
        taker.hand_over()

    def _why_it_failed(self, error: BaseException, steps: int, mirrored: bool) -> str:
        when = f"in step {steps}" if steps else "before its first step"
        if isinstance(error, SystemExit):
            return f"it exited with {error.code!r} {when}. Its own arguments go after `--`, or in script.args"
        if "env://" in str(error) or (isinstance(error, KeyError) and "RANK" in str(error)):
            return "it needs torchrun, whereas a trial starts its ranks itself"
        source = exceptions.raised_at(error).source
        reason = f"it raised {exceptions.summary(error).rstrip('.')} ({source}) {when}"
        if _DENIED.search(str(error)):
            where = "by a relative path, or one in its arguments" if mirrored else "where you own the files"
            reason += f". Nothing was changed. On this machine a checked script can write only {where}"
        elif self._uploads.withheld:
            reason += f". A checked script sends nothing away, so {self._uploads.withheld[-1]} was kept back"
        return reason

    def _keep(self, taken: Taken) -> NoReturn:
        from . import recording

        partial = self._path.with_suffix(".partial")
        try:
            recording.save(taken, partial, self._import_paths)
        except Exception as error:
            traceback.print_exc()
            self._refuse(f"its model cannot be handed to the trials: {exceptions.summary(error)}")
        partial.replace(self._path)
        self._end()

    def _refuse(self, reason: str) -> NoReturn:
        self._end(_refused(self._spec, reason))

    def _end(self, refusal: InputError | None = None) -> NoReturn:
        """Not by an exception, which a script could catch, or answer with one last upload."""
        try:
            if refusal:
                self._refusal.write_text(str(refusal), encoding="utf-8", errors="replace")
            sys.stdout.flush()
        finally:
            os._exit(0)


def _uncompiled(model: Any = None, **options: Any) -> Any:
    return _uncompiled if model is None else model
