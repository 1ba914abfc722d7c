"""`orchestrator.LightningCallback`: `watch` for Lightning."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from .in_process import OnFault, Out, WatchedRun, watch


def _callback_class() -> Any:
    """Lightning comes under two names, and each takes only its own callbacks."""
    older = "lightning" not in sys.modules and (
        "pytorch_lightning" in sys.modules or not find_spec("lightning")
    )
    return import_module("pytorch_lightning" if older else "lightning.pytorch").Callback


class LightningCallback(_callback_class()):  # type: ignore[misc]
    """Watches each `fit()`. The arguments are those of `orchestrator.watch`, and `run` is what it returns."""

    def __init__(
        self, out: Out = None, on_fault: OnFault = "continue", wandb: bool = False, accept: Sequence[str] = ()
    ) -> None:
        self._options: dict[str, Any] = {"out": out, "on_fault": on_fault, "wandb": wandb, "accept": accept}
        self.run: WatchedRun | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.run = watch(module, **self._options)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self.run:
            self.run.close()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        if self.run:
            self.run.__exit__(type(exception), exception, None)
