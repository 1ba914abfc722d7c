"""`orchestrator.watch`: the same as the command, for one loop of a program or a notebook."""

import atexit
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import TracebackType
from typing import Literal, Self

from torch import nn
from torch.optim import Optimizer

from ..errors import NOT_STABLE, InputError, OrchestrateError
from ..workers.attach.interception import Interception
from ..workers.attach.models import unwrapped
from ..workers.schema.records import Fault, Finding
from .options import Options
from .session import Session

OnFault = Literal["continue", "stop", "heal"]
Out = str | os.PathLike[str] | None


class RunStopped(OrchestrateError):
    """A watched loop was ended at a fault, before the update that would have spoiled its weights."""

    exit_code = NOT_STABLE


class WatchedRun:
    """A loop that is being watched, until `close` or the end of its `with` block."""

    _open: "WatchedRun | None" = None

    def __init__(self, session: Session, is_open: bool = True) -> None:
        self._session, self._closed = session, not is_open
        atexit.register(self._close_at_exit)

    @property
    def folder(self) -> Path:
        """For `orchestrator.load`, and for `orchestrate report`, `explain` and `fix`."""
        return self._session.folder

    @property
    def fault(self) -> Fault | None:
        """The first one so far, with its `kind`, `module`, `op`, `source`, `step` and `message`."""
        return self._session.fault

    @property
    def findings(self) -> list[Finding]:
        """What is wrong in fp32 too, so far. Each has a fault's fields, a `cure` and a `severity`."""
        return self._session.findings

    def close(self) -> None:
        """Stops watching, and completes the folder."""
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        failed = not isinstance(error, SystemExit) or error.code
        self._close(error if failed and not self._session.stopped_it else None)

    def _close_at_exit(self) -> None:
        self.__exit__(None, getattr(sys, "last_value", None), None)

    def _close(self, error: BaseException | None) -> None:
        if not self._closed:
            self._closed, WatchedRun._open = True, None
            atexit.unregister(self._close_at_exit)
            self._session.close(error)


def watch(
    model: nn.Module,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    *,
    out: Out = None,
    on_fault: OnFault = "continue",
    wandb: bool = False,
    accept: Sequence[str] = (),
) -> WatchedRun:
    """Watches the loop that trains `model` from now on, and diagnoses its first fault.

    `optimizer` is one or several; without it, every optimizer is followed. `out` is the folder, by default a
    new one in `sweeps/`.
    At a fault, `on_fault="stop"` raises an `OrchestrateError` from the optimizer's step, and `"heal"` holds
    the update back and runs the fewest modules in fp32. Both need every rank of a run to be watched.
    `accept` names the kinds of finding that are meant, which are then notes.
    A second call ends the first, as when a notebook's cell is run again.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model: expected an nn.Module, not {type(model).__name__}.")
    optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer] if optimizer else []
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise InputError(f"optimizer: expected a torch optimizer, not {type(each).__name__}.")
    options = Options(on_fault, wandb, accept)
    if WatchedRun._open is not None:
        WatchedRun._open.close()
    name, folder = type(unwrapped(model)).__name__, None if out is None else Path(out).expanduser()
    if Interception.current is not None:  # under `orchestrate watch` or `check script:`, which has the say
        return WatchedRun(Session.current or Session(name, "", [], folder, Options(), is_a_child=True), False)
    session = Session(name, "watched", sys.argv, folder, options)
    session.attach(RunStopped, model, optimizers)
    WatchedRun._open = WatchedRun(session)
    return WatchedRun._open
