"""The one module that uses the wandb client. It changes the environment, so it needs a process to itself."""

import os
import re
import shutil
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path

import requests
import wandb

from ..definitions import Sweep
from ..workers.schema import serial
from .beside import QUIET
from .content import Content, Heading, Row, is_our_tag
from .overview import CHART, Overview

# These would turn every trial into one and the same run, or hand it to another process.
_NOT_INHERITED = ("RUN_ID", "RESUME", "SWEEP_ID", "LAUNCH", "SERVICE", "FORK_FROM", "RESUME_FROM")
_UNLESS_SET = {"ERROR_REPORTING": "false", "HTTP_TIMEOUT": "10", "INIT_TIMEOUT": "20", "FINISH_TIMEOUT": "45"}
_ARTIFACT_PATIENCE = 10  # times the finish time-out
_MOST_DELETED = 20
_GAVE_UP = re.compile(r'"level":"ERROR[^"]*","msg":"[^"]*(fatal error|artifact|upload)', re.IGNORECASE)
# wandb's words for failures that may pass. Its API calls report a rate limit as no response, and a run
# that once failed to open stays "in use" for the rest of the process.
_MAY_PASS = re.compile("HTTP 429|did not respond in time|is in use")
_SHORTEST_PAUSE = 1.0


class PublishError(Exception):
    """Its message is written for the user."""


class Client:
    def __init__(self, sweep: Sweep, folder: Path) -> None:
        self._tracking, self._folder = sweep.wandb, folder
        self.offline = sweep.wandb.mode == "offline"
        self.group = sweep.wandb.group or f"{sweep.name}-{sweep.id}"
        self.entity, self.project = sweep.wandb.entity, sweep.wandb.project
        self._staging = folder / "wandb" / "staging"
        for name in _NOT_INHERITED:
            os.environ.pop(f"WANDB_{name}", None)
        for name, value in _UNLESS_SET.items():
            os.environ.setdefault(f"WANDB_{name}", value)
        os.environ["WANDB_MODE"] = sweep.wandb.mode
        if self.offline:  # an offline run's artifacts wait here for `wandb sync`
            os.environ |= {"WANDB_DATA_DIR": str(self._staging), "WANDB_ERROR_REPORTING": "false"}
        self._logged_in = self.offline
        quiet = wandb.Settings(**QUIET, finish_timeout_raises=True)
        self._settings = wandb.setup(quiet).settings
        self.destination = ["offline" if self.offline else self._settings.base_url, sweep.wandb]

    def explain(self, error: Exception) -> str:
        text = (
            str(error)
            if isinstance(error, PublishError | wandb.Error)
            else f"{type(error).__name__}: {error}"
        )
        for key in filter(None, (os.environ.get("WANDB_API_KEY"), self._settings.api_key)):
            text = text.replace(key, "<key>")
        return " ".join(text.split())[:400]

    def retry_after(self, error: Exception) -> float | None:
        """The seconds after which a new process may get past this error, or None if it would not."""
        if self.offline or not _MAY_PASS.search("\n".join(map(str, _with_causes(error)))):
            return None
        # wandb does not pass the server's headers on, so ask for them. With no key, requests reads ~/.netrc.
        key = self._settings.api_key
        try:
            answer = requests.post(
                f"{self._settings.base_url}/graphql",
                json={"query": "query Viewer { viewer { id } }"},
                auth=("api", key) if key else None,
                timeout=float(os.environ["WANDB_HTTP_TIMEOUT"]),
            )
            if answer.status_code == HTTPStatus.TOO_MANY_REQUESTS:
                return max(float(answer.headers.get("RateLimit-Reset", 0)), _SHORTEST_PAUSE)
        except (requests.RequestException, ValueError):
            return None
        return _SHORTEST_PAUSE if answer.ok else None

    def offline_files(self, heading: Heading) -> list[Path]:
        return list(self._folder.glob(f"wandb/offline-run-*-{heading.id}"))

    def open(self, heading: Heading) -> "Run":
        """Online, goes on with the run of this id. Offline nothing can be resumed, so it is replaced."""
        self._log_in()
        summary = heading.job_type == "summary"
        if self.offline:
            for stale in self.offline_files(heading) + [self._staging] * summary:
                shutil.rmtree(stale, ignore_errors=True)
        patience = self._settings.finish_timeout * (_ARTIFACT_PATIENCE if summary else 1)
        for run_id in (heading.id, *(f"{heading.id}-{count}" for count in range(2, _MOST_DELETED))):
            try:
                run = wandb.init(
                    id=run_id,
                    name=heading.name,
                    job_type=heading.job_type,
                    config=heading.config,
                    entity=self.entity,
                    project=self.project,
                    group=self.group,
                    dir=self._folder,
                    resume=None if self.offline else "allow",
                    reinit="create_new",
                    settings=wandb.Settings(finish_timeout=patience),
                )
            except wandb.errors.CommError as error:
                if "deleted" not in str(error):  # W&B never gives a deleted run's id out again
                    raise
            else:
                self.entity = run.entity or self.entity
                return Run(run)
        raise PublishError(f'The run "{heading.name}" was deleted too often. Choose another wandb.project.')

    def entity_name(self) -> str:
        self._log_in()
        return self.entity or wandb.Api().default_entity or ""

    def _log_in(self) -> None:
        try:
            self._logged_in = self._logged_in or wandb.login(prompt=False)
        except wandb.errors.AuthenticationError as error:
            if "did not respond in time" not in str(error):
                raise
            # wandb retries a lost connection until its time is up, and then blames its own process.
            raise PublishError(f"{self._settings.base_url} cannot be reached, or does not answer.") from error
        if not self._logged_in:
            raise PublishError("There is no API key. Set WANDB_API_KEY, or run `wandb login`.")


class Run:
    def __init__(self, run: wandb.Run) -> None:
        self._run = run
        # History can only be appended to. `run.step` is no help: it is 0 until a resumed run first logs.
        self.rows: int = run.summary.get("_step", -1) + 1 if run.resumed else 0
        run.define_metric("step", hidden=True)
        run.define_metric("*", step_metric="step", step_sync=False)

    def append(self, row: Row) -> None:
        self._run.log(row, step=self.rows, commit=True)
        self.rows += 1

    def add_overview(self, overview: Overview, artifact_name: str, files: dict[str, Path]) -> None:
        wandb.Table.MAX_ROWS = max(wandb.Table.MAX_ROWS, *map(len, overview.tables.values()))
        shown: Row = {name: _table(rows) for name, rows in overview.tables.items() if rows}
        if overview.points:
            points = _table(overview.points)
            shown[CHART] = wandb.plot.scatter(
                points, overview.time_column, "peak_bytes", "Memory against time"
            )
        self.append(shown)
        artifact = wandb.Artifact(artifact_name, type="sweep")
        for name, path in files.items():
            artifact.add_file(str(path), name, skip_cache=True)
        self._run.log_artifact(artifact)

    def complete(self, content: Content) -> None:
        for row in content.rows[self.rows :]:
            self.append(row)
        # wandb would turn NaN into null, which reads as "not measured".
        self._run.summary.update(serial.plain(content.summary))
        self._run.tags = (*(tag for tag in self._run.tags or () if not is_our_tag(tag)), *content.tags)
        for title, text in content.alerts.items():
            self._run.alert(title=title[:64], text=text, wait_duration=0)

    def finish(self, failed: bool = False) -> None:
        """Waits for the upload. Safe on any thread."""
        log = Path(self._run.settings.log_internal)
        timed_out = False
        try:
            self._run.finish(exit_code=int(failed))
        except TimeoutError:
            timed_out = True
        # When the server refuses data, `finish` returns as usual, and only wandb's log tells.
        logged = log.read_text(errors="replace") if log.exists() else ""
        if not timed_out and not _GAVE_UP.search(logged):
            return
        if '"status":429' in logged:
            raise PublishError("The server's rate limit (HTTP 429) held up a run.")
        if timed_out:
            raise PublishError("Timed out uploading a run.")
        raise PublishError(f"The server refused some of the data; {log} has its answer.")


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _table(rows: list[Row]) -> wandb.Table:
    columns = list({key: None for row in rows for key in row})
    return wandb.Table(
        list(columns), [[row.get(key) for key in columns] for row in rows], allow_mixed_types=True
    )
