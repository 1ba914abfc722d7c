"""The driver of a submitted sweep. It needs Ray, and none of the libraries for configs, reports or W&B."""

import os
import signal
import sys
from contextlib import chdir, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from ..definitions import Sweep, Tracking
from ..errors import FAILED, FINISHED, INTERRUPTED, OrchestrateError
from ..running.console import progress_on_stderr
from ..running.sweeping import run_sweep
from ..scheduling.addresses import lasting_folder
from ..scheduling.on_ray.executors import JoinedRay
from ..store import INDEX, Store, learn_secrets
from ..workers.schema.vocabulary import Verdict
from . import contents, parcel, transcript


class RelayingStore(Store):
    """Also prints each file to the job's log, and first, so that a full disk here costs the user nothing."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(lasting_folder(sweep.id))
        self._tracking, self._numbers = sweep.wandb, count()

    def relay(self, **record: Any) -> None:
        with suppress(OSError):  # the reader will see the gap, and ask again
            sys.stdout.writelines(transcript.lines_of(next(self._numbers), record))
            sys.stdout.flush()

    def save_text(self, name: str, text: str) -> None:
        self.relay(name=name, text=text)
        super().save_text(name, text)

    def save_sweep(self, sweep: Sweep) -> None:
        """With the user's own W&B settings, which the job runs without."""
        super().save_sweep(replace(sweep, wandb=self._tracking))


def main(task: str) -> int:
    """`task` is "run", or "resend" for what an earlier job left in the folder."""
    here = Path.cwd()
    sweep = parcel.sweep_in(here)
    learn_secrets(sweep)
    store = RelayingStore(sweep)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # which is how `ray job stop` asks
    store.relay(folder=str(store.folder))
    code, message = FINISHED, ""
    try:
        if task == "run":
            code = _run(sweep, store, here)
        else:
            _resend(store, with_index=True)
    except OrchestrateError as error:
        code, message = error.exit_code, str(error)
    except KeyboardInterrupt:
        code = INTERRUPTED
    store.relay(ended=FINISHED if code == FAILED and not message else code, message=message)
    if message:
        print(message)  # for `ray job logs`
    return code


def _run(sweep: Sweep, store: RelayingStore, here: Path) -> int:
    plain = Store(store.folder)
    with plain.locked():
        for name, text in parcel.results_in(here):
            contents.take(plain, name, text)
    _resend(store, with_index=False)  # so that this log alone holds the whole sweep
    # The working directory is only a cache, so a relative resources.checkpoint_dir must not start there.
    executor = JoinedRay(sweep, os.environ["RAY_ADDRESS"], parcel.archive_in(here))
    with chdir(store.folder), progress_on_stderr(), executor:
        # The client draws the report.
        results = run_sweep(replace(sweep, wandb=Tracking()), store, executor, with_report=False)
    return FAILED if Verdict.ERROR in results.counts else FINISHED


def _resend(store: RelayingStore, with_index: bool) -> None:
    for name, text in contents.files_of(store):
        if with_index or name != INDEX:
            store.relay(name=name, text=text)
