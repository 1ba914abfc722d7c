"""Trains one trial step by step, with its probes, and stops at the first fault that cannot heal."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import torch

from ...recipes import catalog
from ..emulation import emulate_cuda
from ..precision.policy import Policy
from ..probes import PROBES
from ..runtime import randomness, ranks
from ..runtime.batch_rows import rows
from ..schema import checkpoint_files
from ..schema.messages import Event, Job, Stepped, TrainRequest, Validated
from ..schema.records import Measurements
from ..schema.thresholds import comparison_window
from ..schema.vocabulary import Phase, Status
from ..training import assembly, batches
from ..training.checkpoints import Checkpoints, require_writable
from ..training.core import Trainer
from ..training.validation import validate
from ..watch.schedules import NOISE_RUN, TRIAL
from ..watch.watch import Watch
from .export import export_weights
from .files_read import noting_files_read
from .recipes import load_recipe

Report = Callable[[Event], None]


def train(job: Job, request: TrainRequest, measured: Measurements, report: Report) -> None:
    """Fills `measured` as it goes, so that it holds the steps that ran even if this raises."""
    folder = Path(request.folder) if request.folder else None
    if folder and job.spec.train.save_weights:
        require_writable(folder)
    is_the_users = not (catalog.is_ours(job.spec.recipe) or catalog.is_script(job.spec.recipe))
    read: dict[str, str] = {}
    with (
        noting_files_read(read) if is_the_users else nullcontext(),
        started(job, measured, folder, report) as trial,
    ):
        trial.trainer.seeks_leaks = request.seeks_leaks
        trial.run()
        if folder and job.spec.train.save_weights and measured.status == Status.FINISHED:
            export_weights(trial.trainer, folder)
    measured.files_read = {
        path: mark for path, mark in read.items() if not (folder and path.startswith(str(folder)))
    }


@contextmanager
def started(job: Job, measured: Measurements, folder: Path | None, report: Report) -> Iterator["TrialLoop"]:
    spec = job.spec
    group = ranks.join(job)
    with ExitStack() as stack:
        if group.device.type == "cpu":
            stack.enter_context(emulate_cuda(half_kernels=spec.precision != "fp32"))
        stack.enter_context(Policy.of(spec, group.device).matmul_precision())
        recipe = load_recipe(spec)
        if folder and spec.train.checkpoint_every and recipe.has_changed_its_defaults:
            settings = recipe.settings_of(group.from_first(_stored_weights(folder) if group.first else []))
            recipe = load_recipe(spec := replace(spec, model=settings | spec.model))
        yield TrialLoop(assembly.set_up(spec, recipe, group, measured), measured, folder, report)


def _stored_weights(folder: Path) -> list[str]:
    for step in checkpoint_files.steps_in(folder, 0):
        with suppress(Exception):  # resuming reports one that cannot be read
            return list(
                torch.load(checkpoint_files.path_of(folder, step, 0), "meta", weights_only=True)["parameters"]
            )
    return []


class TrialLoop:
    def __init__(self, trainer: Trainer, measured: Measurements, folder: Path | None, report: Report) -> None:
        self.trainer, self.measured, self._report = trainer, measured, report
        self._train = trainer.spec.train
        self.stream = batches.BatchStream(trainer.recipe, trainer.spec)
        self.watch = Watch(trainer, PROBES, NOISE_RUN if trainer.spec.replica else TRIAL, measured)
        self._share_random_state()
        self._first_random, self._first_batch = randomness.capture(trainer.ranks.device), None
        self._checkpoints = Checkpoints(trainer, folder) if folder and self._train.checkpoint_every else None
        progress = self._checkpoints.resume() if self._checkpoints else None
        if progress:
            self.watch.load_state_dict(progress)
            for step in range(len(measured.losses)):
                self._draw(step)
        self._started = time.monotonic() - (progress["seconds"] if progress else 0.0)

    def run(self, until: int | None = None) -> None:
        """`until` stops before that step, leaving the trial as the step would find it."""
        measured = self.measured
        measured.data_source = self.trainer.recipe.data_source()
        script = self.trainer.recipe.script
        measured.clip_norm = self._train.clip_norm or (script.clip_norm() if script else None)
        measured.script_run = script.fingerprint() if script else ""
        for step in count(len(measured.losses)):
            if step == until:
                return
            batch = self._draw(step)
            last = self._is_last(step)
            try:
                self._step(step, batch, last)
            except Exception as error:
                self.trainer.zero_grad()
                if self.watch.on_error(error, step, batch):
                    return  # the other ranks may be waiting in a collective, so nothing more is shared
                raise
            if last or measured.fault:
                break
            if self._checkpoints and (step + 1) % (self._train.checkpoint_every or 1) == 0:
                seconds = time.monotonic() - self._started
                self._checkpoints.save(step + 1, self.watch.state_dict() | {"seconds": seconds})
        if self._checkpoints:
            self._checkpoints.wait()
            if self._checkpoints.failure:
                measured.warn(self._checkpoints.failure)
        # A repair may be needed on one rank alone.
        for warning in next(filter(None, self.trainer.ranks.gather(self.trainer.parallel.warnings)), []):
            measured.warn(warning)
        self.watch.complete(measured)
        self._try_first_batch_again()

    def _draw(self, step: int) -> Any:
        batch = next(self.stream)
        if step == 0:
            self._first_batch, self.measured.batch_size = batch, rows(batch)
        return batch

    def _step(self, step: int, batch: Any, last: bool) -> None:
        every = self._train.validate_every
        if every and step == 0:
            self._validate(0)
        self._share_random_state()
        self.watch.before_step(step, batch, last)
        self.trainer.step(batch, self.watch)
        assert self.watch.history.last
        self._report(Stepped(step, self.watch.history.last))
        if every and self.measured.fault is None and ((step + 1) % every == 0 or last):
            self._validate(step + 1)

    def _share_random_state(self) -> None:
        """A draw that depends on the data must not part the ranks' LayerDrop for good."""
        if self.trainer.ranks.size > 1:
            randomness.restore(self.trainer.ranks.from_first(randomness.capture()))

    def _is_last(self, step: int) -> bool:
        train = self._train
        if step + 1 == train.step_limit or self.stream.exhausted():
            return True
        if (
            train.min_lr is not None
            and self.trainer.updates >= train.warmup_steps
            and self.trainer.lr <= train.min_lr
        ):
            return True
        limit = train.max_seconds
        return limit is not None and self.trainer.ranks.any(time.monotonic() - self._started >= limit)

    def _validate(self, steps_done: int) -> None:
        self.trainer.phase = Phase.FORWARD
        values = validate(self.trainer)
        self.watch.validated(steps_done, values)
        self._report(Validated(steps_done, values))

    def _try_first_batch_again(self) -> None:
        """Later batches may just be harder. Only the same batch can show that the model got worse."""
        trainer, losses = self.trainer, self.measured.losses
        if self.measured.fault or median(losses[-comparison_window(len(losses)) :]) <= losses[0]:
            return
        buffers = {buffer: buffer.clone() for buffer in trainer.model.buffers()}
        with randomness.preserved(trainer.ranks.device):
            randomness.restore(self._first_random)
            self.measured.first_batch_again = trainer.loss_of(self._first_batch)
        for buffer, value in buffers.items():
            buffer.copy_(value)
