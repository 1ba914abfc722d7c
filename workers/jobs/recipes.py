"""Loads a job's recipe, which may be the recording of a training script."""

import atexit
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from ...recipes import catalog
from ...recipes.loader import Recipe
from ..attach import script_run
from ..confinement import confine
from ..schema.messages import InspectRequest, Job, PlanRequest, TrainRequest
from ..schema.spec import Spec
from ..training import assembly

_recordings: dict[str, Path] = {}


def confine_a_scripts_job(job: Job, scratch: Path) -> None:
    """A trial runs the code of the script's model, which may write as well."""
    if not catalog.is_script(job.spec.recipe):
        return
    shared = [scratch, *([Path(job.recordings)] if job.recordings else [])]
    if isinstance(job.request, TrainRequest) and job.request.folder:
        shared.append(Path(job.request.folder))
    if job.spec.world_size > 1 and job.spec.device == "cuda":
        shared.append(Path("/dev/shm"))  # where NCCL's ranks meet
    for folder in shared:
        with suppress(OSError):  # the trial itself reports a folder that cannot be written
            folder.mkdir(parents=True, exist_ok=True)
    existing = [folder.resolve() for folder in shared if folder.is_dir()]
    confine(existing[0] / f"rank-{job.rank}", script_run.command_of(job.spec), existing)


def record_scripts(job: Job) -> None:
    """Before the job touches a GPU or another rank, as the script's process is a fork of this one."""
    request = job.request
    specs = request.specs if isinstance(request, PlanRequest) else [job.spec]
    for spec in (spec for spec in specs if catalog.is_script(spec.recipe)):
        steps = request.script_steps if isinstance(request, InspectRequest) else 0
        folder = Path(job.recordings or _temporary_folder())
        _recordings[spec.recording] = script_run.record(spec, max(steps, spec.script_steps), folder)


def load_recipe(spec: Spec) -> Recipe:
    if not catalog.is_script(spec.recipe):
        return assembly.load_recipe(spec)
    return assembly.load_recipe(spec, script_run.take_over(spec, _recordings[spec.recording]))


def _temporary_folder() -> str:
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
