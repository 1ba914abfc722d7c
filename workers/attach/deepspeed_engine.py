"""Hears of the passes and updates of DeepSpeed's engine.

With ZeRO or 16-bit weights, the engine scales the loss itself, takes the gradients off the weights, and steps
the loop's optimizer on flat copies, once for each group or not at all. So torch's calls hide its steps.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ... import temporary
from ..watch.probe import Found, Probe, Unseen
from .events import Update
from .recorder import Recorder
from .scripts import once_imported

# The checks that read neither the run's gradients nor its optimizer.
_POSSIBLE = (
    *("ranges", "gradients", "buffers", "wrap", "eval_mode", "same_data"),
    *("future", "padding", "packing", "rows", "objective"),
)


class Engines:
    def __init__(
        self,
        recorder: Recorder,
        shield: AbstractContextManager[Any],
        begin_update: Callable[[Optimizer], None],
        end_update: Callable[[], None],
    ) -> None:
        self._recorder, self._shield, self._begin, self._end = recorder, shield, begin_update, end_update
        self.stepping: Any = None  # the engine whose update is under way
        self._loss: Tensor | None = None  # of the coming backward pass, with no loss scale
        self._scale: float | None = None
        self._applies = True

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as undo:

            def patch(module: Any) -> None:
                kind = module.DeepSpeedEngine
                ours = {"backward": self._with_loss, "scale": self._with_loss, "_take_model_step": self._step}
                for name in ours.keys() & vars(kind).keys():
                    undo.enter_context(
                        temporary.attribute(kind, name, self._around(ours[name], vars(kind)[name]))
                    )

            undo.enter_context(once_imported("deepspeed.runtime.engine", patch))
            yield

    def losses(self, given: list[Tensor]) -> list[Tensor]:
        """What a backward pass from these stands for."""
        loss, self._loss = self._loss, None
        return given if loss is None else [loss]

    def describe(self, update: Update, weights: Sequence[Tensor]) -> None:
        wrapper = self.stepping.optimizer
        update.parameters, update.loss_scale = list(weights), self._scale
        update.skipped = not self._applies
        update.norm = math.inf if update.skipped else float(getattr(wrapper, "_global_grad_norm", 0) or 0)

    def _around(self, ours: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def method(engine: Any, *args: Any, **kwargs: Any) -> Any:
            call = partial(original, engine, *args, **kwargs)
            if self._recorder.stands_aside() or not isinstance(_inside(engine.optimizer), Optimizer):
                return call()
            with self._shield:
                habits = self._recorder.habits
                habits.under_deepspeed = True
                if engine.fp16_enabled() or engine.bfloat16_enabled():
                    habits.copied_from = torch.float16 if engine.fp16_enabled() else torch.bfloat16
            return ours(engine, call, *args, **kwargs)

        return method

    def _with_loss(self, engine: Any, call: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        loss = args[0] if args else kwargs.get("loss")
        if isinstance(loss, Tensor):
            with self._shield:
                parts = engine.gradient_accumulation_steps() if kwargs.get("scale_wrt_gas", True) else 1
                self._loss = loss.float() / parts
        return call()

    def _step(self, engine: Any, call: Callable[[], Any], *_: Any, **__: Any) -> Any:
        optimizer, begun = _inside(engine.optimizer), False

        def begin(*_: Any) -> None:
            """The norm is known by the optimizer's first step, and the weights are still as they were."""
            nonlocal begun
            if not begun and not self._recorder.closed:
                begun = True
                self._begin(optimizer)

        with self._shield:
            self._scale = _loss_scale(engine)
        self.stepping, self._applies = engine, True
        try:
            with optimizer.register_step_pre_hook(begin):
                result = call()
            self._applies = begun
            begin()
        finally:
            self.stepping = None
        self._end()
        return result


def _inside(wrapper: Any) -> Any:
    """The loop's optimizer. None where the engine has not wrapped it, and so steps it as any loop would."""
    return None if isinstance(wrapper, Optimizer) else getattr(wrapper, "optimizer", None)


def _loss_scale(engine: Any) -> float | None:
    if scaler := getattr(engine.optimizer, "torch_autocast_gradscaler", None):
        return scaler.get_scale()
    return float(engine.optimizer.loss_scale) if engine.fp16_enabled() else None


def limited(kind: type[Probe]) -> type[Probe]:
    """The same probe, or one that says why it cannot look."""

    class Blind(Probe):
        check = kind.check

        def applies(self) -> bool:
            return bool(self.check) and kind(self.watch).applies()

        def look(self) -> Found:
            raise Unseen("DeepSpeed keeps the gradients and the optimizer's weights to itself.")

    return kind if kind.check in _POSSIBLE else Blind
