"""Starts a job."""

import hashlib
import re
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..definitions import Sweep, Tracking
from ..running.console import say
from ..scheduling import bundle
from ..store import Store
from ..workers.schema import serial
from . import parcel
from .jobs_api import JobsApi

SWEEP_KEY, CONTENT_KEY = "orchestrate_sweep", "orchestrate_content"  # of a job's metadata


def fingerprint(sweep: Sweep) -> str:
    """Equal for sweeps that a cluster would run alike."""
    content = serial.dumps(replace(sweep, id="", wandb=Tracking()), sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:32]


def new_job_id(name: str) -> str:
    return f"orchestrate-{re.sub(r'[^A-Za-z0-9_-]+', '-', name)[:30]}-{uuid.uuid4().hex[:8]}"


def send(api: JobsApi, job_id: str, sweep: Sweep, store: Store) -> None:
    archive = bundle.pack(sweep)
    say(bundle.describe(archive, sweep.directory))
    with tempfile.TemporaryDirectory() as scratch:
        runtime: dict[str, Any] = _runtime(Path(scratch)) | ({"pip": sweep.pip} if sweep.pip else {})
        if left_out := parcel.write(Path(runtime["working_dir"]), sweep, archive, store):
            say(
                f"{left_out} stored files are too many to send. Trials that the cluster lacks will run again."
            )
        api.submit(job_id, _command("run"), runtime, {SWEEP_KEY: sweep.id, CONTENT_KEY: fingerprint(sweep)})


def ask_again(api: JobsApi, sweep_id: str) -> str:
    """Starts a job that only prints the sweep's folder on the cluster, and returns its id."""
    job_id = new_job_id("resend")
    with tempfile.TemporaryDirectory() as scratch:
        runtime = _runtime(Path(scratch))
        parcel.write(Path(runtime["working_dir"]), Sweep("", [], "", id=sweep_id), b"", Store(Path(scratch)))
        api.submit(job_id, _command("resend"), runtime, {})
    return job_id


def _command(task: str) -> str:
    """A shell reads it, so it holds nothing of the user's."""
    return f"python -m {__package__} {task}"


def _runtime(scratch: Path) -> dict[str, Any]:
    (scratch / "parcel").mkdir()
    return {"working_dir": str(scratch / "parcel"), "py_modules": bundle.copy_packages(scratch)}
