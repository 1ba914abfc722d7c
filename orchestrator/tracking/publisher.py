"""Keeps one run for each trial up to date, and ends with the summary run and the workspace."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Semaphore

from ..definitions import Sweep, Trial
from ..judging.results import Result, Results, result_of
from ..store import Store
from ..workers.schema.messages import Event, Stepped, Validated
from ..workers.schema.vocabulary import Verdict
from .artifact import artifact_files
from .client import Client, PublishError, Run
from .content import Content, Heading, Row, content_of, heading_of, step_row, validation_row
from .ledger import Ledger, digest
from .overview import overview_heading, overview_of
from .publication import Publication

_UPLOADS = 8  # runs that finish at once
_MOST_WAITING = 32  # runs that stay open for a verdict; others are opened again at the end
_REST = 60  # seconds without a new run, after a failure


class Publisher:
    """A failure during the sweep is dropped, as `close` tries again from the store, and reports its own."""

    def __init__(self, sweep: Sweep, folder: Path, on_progress: Callable[[], None]) -> None:
        self._sweep, self._folder, self._on_progress = sweep, folder, on_progress
        self._client = Client(sweep, folder)
        kind = "offline" if self._client.offline else "online"
        self._ledger = Ledger(folder / "wandb" / "published" / kind)
        self._trials = {trial.id: trial for trial in sweep.trials}
        self._open: dict[str, Run] = {}
        self._validation: dict[str, Row] = {}  # by trial, until the step whose row it shares
        self._waiting: dict[str, None] = {}  # finished trials whose verdict is not final, oldest first
        self._uploads: dict[str, Future[None]] = {}
        self._pool, self._room = ThreadPoolExecutor(_UPLOADS), Semaphore(4 * _UPLOADS)
        self._resting_until = 0.0

    def started(self, trial: Trial) -> None:
        self._trials[trial.id] = trial
        self._waiting.pop(trial.id, None)
        with self._tolerantly():
            heading = heading_of(self._sweep, trial)
            if self._client.offline and heading.id in self._open:  # a retry, whose steps may differ
                self._finish(heading.id, None, failed=True)
            if time.monotonic() >= self._resting_until:
                self._run_of(heading)

    def event(self, trial_id: str, event: Event) -> None:
        with self._tolerantly():
            run = self._open.get(heading_of(self._sweep, self._trials[trial_id]).id)
            if isinstance(event, Validated):
                self._validation[trial_id] = validation_row(event.steps_done, event.values)
            # A retry repeats steps, and a checkpoint jumps past some, which the store fills in at the end.
            elif run and isinstance(event, Stepped) and event.step == run.rows:
                earlier = self._validation.pop(trial_id, {})
                run.append(
                    (earlier if earlier.get("step") == run.rows else {}) | step_row(event.step, event.record)
                )

    def finished(self, trial: Trial) -> None:
        self._trials[trial.id] = trial
        self._waiting[trial.id] = None
        store = Store(self._folder)  # a new one, as a store remembers which files were missing
        for waiting in [self._trials[trial_id] for trial_id in self._waiting]:
            with self._tolerantly():
                result = result_of(store, waiting, self._trials.get(waiting.twin or ""))
                twin_to_come = waiting.twin and not store.measurements(waiting.twin)
                final = result and not twin_to_come and not result.judgement.needs_replicas
                if final or len(self._waiting) > _MOST_WAITING:
                    del self._waiting[waiting.id]
                    if result and time.monotonic() >= self._resting_until:
                        self._publish_trial(result, store, final=bool(final))

    def close(self, sweep: Sweep, recheck: bool) -> Publication:
        """With `recheck`, even runs that an earlier, whole publication sent are opened again."""
        self._sweep = sweep
        try:
            results = Results(Store(self._folder), sweep)
            self._uploads = {name: upload for name, upload in self._uploads.items() if not upload.done()}
            self._ledger.begin(recheck and not self._client.offline)
            for result in results.finished:
                self._publish_trial(result, results.store)
                self._require_uploads(patiently=False)
            for heading_id in list(self._open):  # trials that never finished
                self._finish(heading_id, None, failed=True)
            self._publish_overview(results)
            self._require_uploads(patiently=True)
            workspace = "" if self._client.offline else self._workspace(results)
        except Exception as error:
            problem = self._client.explain(error)
            return Publication(problem=problem, retry_after=self._client.retry_after(error))
        self._ledger.end()
        return Publication(len(results.finished), workspace)

    def _publish_trial(self, result: Result, store: Store, final: bool = True) -> None:
        heading = heading_of(self._sweep, result.trial)
        content = content_of(result, store.measurements(result.trial.twin) if final else None)
        if not final:
            content = Content(content.rows[: len(result.measured.losses)])
        fingerprint = digest(
            self._client.destination, heading, len(content.rows), content.summary, content.tags
        )
        if not self._is_published(heading, fingerprint):
            self._run_of(heading).complete(content)
            self._finish(heading.id, fingerprint, failed=result.verdict == Verdict.ERROR)

    def _publish_overview(self, results: Results) -> None:
        heading, overview = overview_heading(self._sweep), overview_of(results)
        with TemporaryDirectory(prefix="orchestrate-artifact-") as scratch:
            files = artifact_files(results, Path(scratch))
            sizes = {name: path.stat().st_size for name, path in files.items()}
            fingerprint = digest(self._client.destination, heading, overview.content, overview.tables, sizes)
            if not self._is_published(heading, fingerprint):
                run = self._run_of(heading)
                run.add_overview(overview, f"sweep-{self._sweep.id}", files)
                run.complete(overview.content)
                self._finish(heading.id, fingerprint)

    def _workspace(self, results: Results) -> str:
        from .workspace import save_workspace  # slow to import, and of no use offline

        try:
            return save_workspace(results, self._client.entity_name(), self._client.project)
        except Exception as error:
            raise PublishError(
                f"The runs arrived, but not the workspace: {self._client.explain(error)}"
            ) from error

    def _is_published(self, heading: Heading, fingerprint: str) -> bool:
        self._await_upload(heading.id)
        if self._client.offline and not self._client.offline_files(heading):
            return False
        return self._ledger.holds(heading.id, fingerprint)

    def _run_of(self, heading: Heading) -> Run:
        if heading.id not in self._open:
            self._await_upload(heading.id)
            self._ledger.forget(heading.id)
            self._open[heading.id] = self._client.open(heading)
        return self._open[heading.id]

    def _finish(self, run_id: str, fingerprint: str | None, failed: bool = False) -> None:
        run = self._open.pop(run_id)

        def upload() -> None:
            try:
                run.finish(failed)
                if fingerprint:
                    self._ledger.record(run_id, fingerprint)
                self._on_progress()
            finally:
                self._room.release()

        self._room.acquire()
        self._uploads[run_id] = self._pool.submit(upload)

    def _await_upload(self, run_id: str) -> None:
        if run_id in self._uploads:
            self._uploads.pop(run_id).result()

    def _require_uploads(self, patiently: bool) -> None:
        """Raises the first failure, so that an outage costs one time-out and not one for each run."""
        for run_id, upload in list(self._uploads.items()):
            if patiently or upload.done():
                self._await_upload(run_id)

    @contextmanager
    def _tolerantly(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._resting_until = time.monotonic() + _REST
