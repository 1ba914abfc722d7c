"""`orchestrator.TrainerCallback`: `watch` for transformers' Trainer."""

from collections.abc import Sequence
from typing import Any

import transformers

from .in_process import OnFault, Out, WatchedRun, watch


class TrainerCallback(transformers.TrainerCallback):
    """Watches each `train()`. The arguments are `orchestrator.watch`'s, and `run` is what it returns."""

    def __init__(
        self, out: Out = None, on_fault: OnFault = "continue", wandb: bool = False, accept: Sequence[str] = ()
    ) -> None:
        self._options: dict[str, Any] = {"out": out, "on_fault": on_fault, "wandb": wandb, "accept": accept}
        self.run: WatchedRun | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.run = watch(given["model"], **self._options)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self.run:
            self.run.close()
