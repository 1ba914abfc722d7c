"""What is heard of a user's loop: its passes and its updates, and the moments at which they come."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..runtime.conduct import Backward, Clipping
from ..runtime.tensors import local
from .tape import Source, Tape


@dataclass
class Pass:
    """One micro-batch, from the first call of the model to backward."""

    number: int  # in the whole run, from 0
    ends: list[tuple[Source, Tensor | None]]
    loss: Tensor  # as backward got it, but unscaled

    @cached_property
    def tape(self) -> Tape:
        return Tape(self.ends)


@dataclass
class Update:
    """An optimizer is about to step, or its loss scaler has just kept it from it."""

    optimizer: Optimizer | None  # None where the loop changes its weights by hand
    parameters: list[Tensor]
    passes: list[Pass]
    shared: bool = False  # another optimizer has already used these passes
    loss_scale: float | None = None
    gradient_scale: float = 1.0  # a fused optimizer is handed gradients that are still scaled
    skipped: bool = False
    clippings: list[Clipping] = field(default_factory=list)  # since the update before
    norm: float | None = None  # of all ranks' gradients, where an engine has taken them off the weights
    hold_back: bool = field(default=False, init=False)  # for the listener to set

    @property
    def applies(self) -> bool:
        return not (self.skipped or self.hold_back)

    @property
    def clipping(self) -> Clipping | None:
        """The last by norm."""
        return next(
            (each for each in reversed(self.clippings) if each.norm is not None and each.gradients), None
        )

    def gradients(self) -> list[Tensor]:
        return [local(parameter.grad) for parameter in self.parameters if parameter.grad is not None]

    def drop_gradients(self) -> None:
        """An optimizer passes over a weight that has no gradient. An update by hand needs one."""
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad = None if self.optimizer else torch.zeros_like(parameter.grad)


class Listener:
    """None of its errors reaches the loop. To end the loop, it sets `stop_with`."""

    stop_with: BaseException | None = None

    def before_forward(self) -> None:
        """At the first call of the model after an update."""

    def around_call(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def around_backward(self, described: Callable[[], Backward]) -> AbstractContextManager[Any]:
        return nullcontext()

    def after_backward(self, passes: int) -> None:
        """With the number of passes that now wait for an update."""

    def before_update(self, update: Update) -> None:
        pass

    def after_update(self, update: Update) -> None:
        pass

    def abandoned(self, passes: list[Pass]) -> None:
        """The loop saw that a loss was not finite, and went on to its next batch with no update."""

    def saving(self) -> None:
        """The loop asked for its model's state, as for a checkpoint."""

    def models_changed(self) -> None:
        """The loop made a new optimizer, and may want the memory of its earlier model back."""

    def gave_up(self, error: Exception) -> None:
        pass
