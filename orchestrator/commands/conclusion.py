"""Ends `submit` and `fetch` as `sweep` ends: the report, W&B, the table and the exit code."""

from pathlib import Path

from ..errors import BAD_INPUT, FAILED, FINISHED, InputError, MachineryError
from ..judging.results import Results
from ..reports.saving import save_report
from ..reports.table import as_table
from ..reports.wording import command_line
from ..running.console import say
from ..store import Store
from ..submission import transcript
from ..submission.jobs_api import RayJob
from ..submission.receiving import Receiver
from .exit_codes import exit_code


def conclude(receiver: Receiver, store: Store) -> int:
    job = receiver.job
    if receiver.code == BAD_INPUT:
        raise InputError(receiver.message)
    code, whole = FINISHED, False
    if receiver.has_index:
        if store.earlier_sweep() is None:
            raise MachineryError(f"Cannot write to {store.folder}: {', '.join({*store.unsaved.values()})}.")
        results = Results(store)
        save_report(results)
        whole = not results.unfinished and (receiver.code == FINISHED or job.status == "succeeded")
        if not job.is_live:
            _publish(results)
        if any(result.trial.spec.train.save_weights for result in results.finished):
            place = results.sweep.resources.checkpoint_dir or "checkpoints"
            say(f"Weights stay on the cluster, in {Path(receiver.cluster_folder, place)}")
        print(as_table(results))
        code = exit_code(results)
    if whole or job.is_live:
        return code
    say(receiver.message or _why_it_ended(job))
    say(
        "Finished trials are kept. To resume, submit again with " + command_line(["--out", str(store.folder)])
    )
    return max(code, FAILED)


def _why_it_ended(job: RayJob) -> str:
    if job.status == "stopped":
        return f"Job {job.id} was stopped."
    if job.status == "succeeded":
        return f"Job {job.id} finished, but not all of its results are here."
    # Ray quotes the end of the log, which may start in the middle of a record.
    lines = [line for line in job.message.splitlines() if transcript.MARK not in line and " " in line]
    return f"Job {job.id} failed. " + "\n".join(lines)


def _publish(results: Results) -> None:
    """From here, so that the cluster never sees the W&B key."""
    if results.sweep.wandb.mode != "disabled":
        from ..tracking.live import LiveTracker

        for line in LiveTracker(results.sweep, results.store).close(results):
            say(line)


def still_runs(job_id: str, url: str, store: Store, state: str = "is still") -> str:
    fetch = ["orchestrate", "fetch", job_id, "--address", url, "--out", str(store.folder)]
    return (
        f"Job {job_id} {state} running.\n"
        f"To fetch its results: {command_line(fetch)}\n"
        f"To stop it: {command_line(['ray', 'job', 'stop', job_id, '--address', url])}"
    )
