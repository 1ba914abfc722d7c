"""Sends a sweep to where MLflow's own settings point, with a run for each trial."""

import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

from .. import temporary
from ..errors import MachineryError
from ..judging.results import Results
from ..redaction import hidden
from ..reports.wording import counted
from ..workers.schema.vocabulary import Verdict
from .content import SWEEP_KEY
from .ledger import digest
from .plain_runs import PlainRun, plain_runs

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

T = TypeVar("T")

_EXPERIMENT = "orchestrate"
_FINGERPRINT = "orchestrate.fingerprint"  # a tag, which is set once all else has arrived
_NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}  # read when mlflow is imported
_UNLESS_SET = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",  # its own 7 wait four minutes for a server that is down
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_LOGGING_LEVEL": "ERROR",  # its warnings quote addresses, with their passwords
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_LONGEST_NAME, _LONGEST_TEXT = 250, 5000  # that a server takes


def publish(results: Results) -> str:
    """Returns what to tell the user."""
    with temporary.environment(**_UNLESS_SET | dict(os.environ) | _NO_TELEMETRY):
        import mlflow

        try:
            client = mlflow.MlflowClient()
            experiment = _experiment_id(client)
            earlier = {run.data.tags.get("trial"): run for run in _runs(client, experiment, results.sweep.id)}
            for run in plain_runs(results):
                _publish_run(client, experiment, run, earlier.get(run.trial))
            place = f'the experiment "{client.get_experiment(experiment).name}" at {client.tracking_uri}'
        except Exception as error:  # each kind of store raises its own
            cause = " ".join(hidden(str(error)).split())[:800]
            raise MachineryError(
                f"MLflow: not everything was published. {cause}\n"
                "No result is lost. Check MLFLOW_TRACKING_URI, and run the same command again."
            ) from None
    return hidden(f"MLflow: sent {counted(len(results.finished), 'run')} to {place}")


def _experiment_id(client: "MlflowClient") -> str:
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
    if not name and (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")):
        return client.get_experiment(chosen).experiment_id
    found = client.get_experiment_by_name(name or _EXPERIMENT)
    return found.experiment_id if found else client.create_experiment(name or _EXPERIMENT)


def _runs(client: "MlflowClient", experiment: str, sweep_id: str) -> Iterator["Run"]:
    token = None
    while True:
        page = client.search_runs([experiment], f"tags.{SWEEP_KEY} = '{sweep_id}'", page_token=token)
        yield from page
        if not (token := page.token):
            return


def _publish_run(client: "MlflowClient", experiment: str, run: PlainRun, earlier: "Run | None") -> None:
    from mlflow.entities import Metric, Param, RunTag

    fingerprint = digest(run)
    if earlier and earlier.data.tags.get(_FINGERPRINT) == fingerprint:
        return
    params = {key: str(value)[:_LONGEST_TEXT] for key, value in _renamed(run.config).items()}
    curves, texts = _renamed(run.curves), _renamed(run.texts)
    missing = _missing_points(client, earlier, params, curves) if earlier else None
    if earlier and missing is not None:
        stored = earlier
    else:
        if earlier:
            client.delete_run(earlier.info.run_id)  # which `mlflow runs restore` undoes
        tags = {key: params[key] for key in (SWEEP_KEY, "trial")}
        stored, missing = client.create_run(experiment, tags=tags, run_name=run.name[:_LONGEST_NAME]), curves
    for name, value in _renamed(run.figures).items():
        if _as_stored(stored.data.metrics.get(name)) != _as_stored(value):
            missing[name] = {0: value}
    run_id, now = stored.info.run_id, int(time.time() * 1000)
    client.log_batch(
        run_id,
        [
            Metric(name, value, now, step)
            for name, points in missing.items()
            for step, value in points.items()
        ],
        [Param(key, value) for key, value in params.items()],
        [RunTag(key, text[:_LONGEST_TEXT]) for key, text in texts.items() if text],
        synchronous=True,
    )
    for key in stored.data.tags.keys() & {key for key, text in texts.items() if not text}:
        client.delete_tag(run_id, key)
    client.set_terminated(run_id, "FAILED" if run.texts["verdict"] == Verdict.ERROR else "FINISHED")
    client.set_tag(run_id, _FINGERPRINT, fingerprint, synchronous=True)


def _missing_points(
    client: "MlflowClient", earlier: "Run", params: dict[str, str], curves: dict[str, dict[int, float]]
) -> dict[str, dict[int, float]] | None:
    """None if the run holds a parameter or a point that is no longer so, as MLflow can take neither back."""
    if any(params.get(key, value) != value for key, value in earlier.data.params.items()):
        return None
    missing = {name: dict(points) for name, points in curves.items()}
    for name in earlier.data.metrics.keys() & curves.keys():
        for point in client.get_metric_history(earlier.info.run_id, name):
            if _as_stored(curves[name].get(point.step)) != _as_stored(point.value):
                return None
            missing[name].pop(point.step, None)
    return missing


def _as_stored(value: float | None) -> str:
    """Equal for two NaNs, and for infinity and the largest number, which a database keeps in its place."""
    if value is None or value != value:
        return str(value)
    return str(max(-sys.float_info.max, min(value + 0.0, sys.float_info.max)))


def _renamed(values: Mapping[str, T]) -> dict[str, T]:
    """MLflow takes only these characters in a name, and only a name that is a plain relative path."""
    refused = re.compile(r"[^\w ./:-]|(?<![^/])[./]|/$")
    return {refused.sub("_", name[:_LONGEST_NAME]): value for name, value in values.items()}
