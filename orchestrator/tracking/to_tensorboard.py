"""Writes a sweep as TensorBoard's event files, with a run for each trial."""

import io
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from ..errors import MachineryError
from ..judging.results import Results
from ..reports.wording import command_line, counted
from ..store import write_atomically
from .ledger import digest
from .plain_runs import PlainRun, plain_runs

_OURS = ".orchestrate"  # ends the name of each file that we wrote, and so may delete
_LONGEST_NAME = 120


def publish(results: Results) -> str:
    """Returns what to tell the user."""
    folder = results.store.folder / "tensorboard"
    try:
        current = {_written(run, folder) for run in plain_runs(results)}
        for stale in set(folder.glob(f"*/events.out.tfevents.*{_OURS}")) - current:
            stale.unlink()
            with suppress(OSError):  # it holds something else
                stale.parent.rmdir()
    except OSError as error:
        raise MachineryError(f"Cannot write to {folder}: {error.strerror}.") from None
    viewer = command_line(["tensorboard", "--logdir", str(folder)])
    return f"TensorBoard: wrote {counted(len(current), 'run')}. To look: {viewer}"


def _written(run: PlainRun, folder: Path) -> Path:
    """A run that changed gets a later name, as a TensorBoard that is open never reads a file twice."""
    folder /= (
        re.sub(r"[^\w.=+-]+", "_", run.name, flags=re.ASCII)[-_LONGEST_NAME:].lstrip("._") + f"_{run.trial}"
    )
    ending, now = digest(run) + _OURS, time.time()
    if unchanged := next(folder.glob(f"events.out.tfevents.*.{ending}"), None):
        return unchanged
    content = io.BytesIO()
    writer = RecordWriter(content)
    writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
    for step, summary in _summaries(run):
        writer.write(Event(wall_time=now, step=step, summary=summary).SerializeToString())
    path = folder / f"events.out.tfevents.{now:.6f}.{ending}"
    write_atomically(path, content.getvalue())
    return path


def _summaries(run: PlainRun) -> Iterator[tuple[int, Summary]]:
    yield 0, hparams_pb(run.config | {"verdict": run.texts["verdict"]}, trial_id=run.trial)
    for name, text in run.texts.items():
        if text:
            # Text is shown as Markdown, which would take the stars of a command's globs for emphasis.
            yield 0, text_pb(name, f"`{text}`" if name in ("fix", "fix_overrides") else text)
    curves = run.curves | {name: {0: value} for name, value in run.figures.items()}
    for step in sorted({step for points in curves.values() for step in points}):
        summary = Summary()
        for name, points in curves.items():
            if step in points:
                summary.value.add(tag=name, simple_value=points[step])
        yield step, summary
