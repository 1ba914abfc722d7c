"""The driver's side of W&B. The client runs in a child process, so it can neither delay nor fail a sweep."""

import logging
import math
import os
import pickle
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

from ..definitions import Sweep, Trial
from ..judging.results import Results
from ..store import Store, without_secrets
from ..workers.schema.messages import Event
from .processes import kill_tree
from .publication import Publication

_MOST_SILENCE, _MOST_CLOSING = 60.0, 300.0  # seconds, at the end of a sweep
_MOST_RETRYING = 300.0  # seconds in which no run arrives

Outbox = SimpleQueue[tuple[Any, ...] | None]  # None is the end
Inbox = SimpleQueue[Publication | None]  # None is a sign of progress


class LiveTracker:
    """Call it from one thread. No method raises, and only `close` and `publish` wait."""

    def __init__(self, sweep: Sweep, store: Store) -> None:
        self._folder, self._tracking = store.folder, sweep.wandb
        self._last_progress = time.monotonic()
        self._start(sweep)

    def _start(self, sweep: Sweep) -> None:
        self._outbox: Outbox = SimpleQueue()
        self._inbox: Inbox = SimpleQueue()
        self._child: subprocess.Popen[bytes] | None = None
        # -P keeps a user's own wandb.py or orchestrator/ out of the child's imports.
        command = [sys.executable, "-P", "-m", __package__, str(os.getpid())]
        path = [*filter(None, [os.environ.get("PYTHONPATH")]), str(Path(__file__).parents[2])]
        try:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
                start_new_session=True,  # with no terminal it cannot prompt, and Ctrl-C is the driver's
            )
        except OSError as error:
            self._inbox.put(Publication(problem=f"Its process could not be started: {error}"))
            return
        self._send(without_secrets(sweep), self._folder.resolve())
        threading.Thread(target=_write, args=(self._outbox, self._child.stdin), daemon=True).start()
        threading.Thread(target=_read, args=(self._child.stdout, self._inbox), daemon=True).start()

    def started(self, trial: Trial) -> None:
        self._send("started", trial)

    def event(self, trial: Trial, event: Event) -> None:
        self._send("event", trial.id, event)

    def finished(self, trial: Trial) -> None:
        self._send("finished", trial)

    def close(self, results: Results) -> list[str]:
        outcome = self._conclude(results.sweep, False, _MOST_SILENCE, time.monotonic() + _MOST_CLOSING)
        return outcome.lines(self._folder, self._tracking)

    def publish(self, sweep: Sweep, patience: float) -> Publication:
        """Like `close`, but asks the server about every run, and waits for as long as runs keep arriving."""
        return self._conclude(sweep, True, patience, math.inf)

    def abandon(self) -> None:
        self._outbox.put(None)
        child, self._child = self._child, None
        if child:
            kill_tree(child.pid)
            child.wait()

    def _send(self, *message: Any) -> None:
        if self._child and self._child.poll() is None:
            self._outbox.put(message)

    def _conclude(self, sweep: Sweep, recheck: bool, silence: float, deadline: float) -> Publication:
        """After a failure that passes, such as a rate limit, a new child sends the runs that are left."""
        self._last_progress = time.monotonic()
        sweep = without_secrets(sweep)
        self._send("close", sweep, recheck)
        while (outcome := self._outcome(silence, deadline)).retry_after is not None:
            pause = outcome.retry_after
            if time.monotonic() + pause > min(deadline, self._last_progress + _MOST_RETRYING):
                return replace(
                    outcome, problem=f"The server is busy for {pause:,.0f} s more. {outcome.problem}"
                )
            logging.getLogger(__name__).warning("W&B: the server is busy. Going on in %.0f s.", pause)
            time.sleep(pause)
            self._start(sweep)
            self._send("close", sweep, False)
        return outcome

    def _outcome(self, silence: float, deadline: float) -> Publication:
        try:
            while True:
                if outcome := self._inbox.get(timeout=max(0.0, min(silence, deadline - time.monotonic()))):
                    return outcome
                self._last_progress = time.monotonic()
        except Empty:
            return Publication(problem="Timed out waiting for the upload.")
        finally:
            self.abandon()


def _write(outbox: Outbox, pipe: IO[bytes]) -> None:
    with suppress(OSError), pipe:
        for message in iter(outbox.get, None):
            pickle.dump(message, pipe)
            pipe.flush()


def _read(pipe: IO[bytes], inbox: Inbox) -> None:
    with suppress(EOFError, OSError, pickle.UnpicklingError), pipe:
        while True:
            inbox.put(pickle.load(pipe))
    inbox.put(Publication(problem="Its process ended early."))
