"""Logs a watched run to W&B, with the user's own client: into her script's run, or else into a new one."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..judging.metrics import Metrics
from ..judging.results import Result
from ..redaction import hidden
from ..reports.data import flat_row
from ..workers.schema.records import Step

_PREFIX = "orchestrate/"
_MARGINS = (
    "headroom",
    "attention_logit",
    "output_log_z",
    "gradient_error",
    "lost_update_share",
    "skipped_steps",
)
# Left to itself, a run sends its command line, code, packages and console, which are no measurements.
QUIET: dict[str, Any] = {
    "silent": True,
    "console": "off",
    "symlink": False,
    "disable_git": True,
    "save_code": False,
    "disable_job_creation": True,
    "label_disable": True,
    "sagemaker_disable": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}
_PAUSE = 0.5  # seconds between two rows


def require_wandb() -> None:
    if find_spec("wandb") is None:
        raise InputError("W&B was asked for, but its client is not installed. Run `pip install wandb`.")


class RunBeside:
    """No method raises. After a failure it says so once, and logs no more."""

    def __init__(self, name: str, folder: Path) -> None:
        self._name, self._folder = name, folder
        self._run: Any = None
        self._is_ours = self._failed = False
        self._due = 0.0

    def log(self, step: int, record: Step, metrics: Metrics) -> None:
        if self._failed or time.monotonic() < self._due:
            return
        row = {
            "step": step,
            "loss": record.loss,
            "grad_norm": record.grad_norm,
            "loss_scale": record.loss_scale,
        }
        row |= {key: metrics[key] for key in _MARGINS if metrics.get(key) is not None}
        with self._tolerantly():
            # In the script's run the values join its next row, so that its own step count stays as it is.
            self._opened().log({_PREFIX + key: value for key, value in row.items()}, commit=self._is_ours)
        self._due = time.monotonic() + _PAUSE

    def alert(self, title: str, text: str) -> None:
        if not self._failed:
            with self._tolerantly():
                self._opened().alert(title=f"orchestrate: {title}"[:64], text=hidden(text), wait_duration=0)

    def close(self, result: Result | None) -> None:
        if self._failed or self._run is None:
            return
        with self._tolerantly():
            if result and (self._is_ours or sys.modules["wandb"].run is self._run):
                summary = {
                    key: flat_row(result)[key] for key in ("verdict", "reason", "skipped_checks", "ended")
                }
                self._run.summary.update({_PREFIX + key: value for key, value in summary.items()})
            if self._is_ours:
                self._run.finish()

    def _opened(self) -> Any:
        """Not before the first step, by which a script has started its own run."""
        import wandb

        if not self._is_ours:
            self._run = wandb.run
        if self._run is None:
            settings = wandb.Settings(**QUIET)
            self._run = wandb.init(name=self._name, dir=self._folder, reinit="create_new", settings=settings)
            self._is_ours = True
        return self._run

    @contextmanager
    def _tolerantly(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed = True
            print(
                f"orchestrate: W&B gets no more of this run. {type(error).__name__}: {hidden(str(error))}",
                file=sys.stderr,
            )
