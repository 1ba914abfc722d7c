"""Whether a loop's own checkpointing computes something else the second time, or changes a buffer twice."""

import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .... import temporary
from ...diagnosis.source_lines import model_line
from ...runtime import randomness
from ...runtime.conduct import Backward
from ...runtime.module_state import GENERATORS, generator_state, hookable, same_value
from ...runtime.tensors import floats_in, local, relative_error, sample
from ...schema import thresholds
from ...schema.records import Finding
from ...schema.vocabulary import Mistake, Phase
from ...tap.patches import Patches
from ...watch.watch import Watch
from . import Audit, suppress_errors

_LOOKS = 2  # backward passes
_VALUES, _MOST_CALLS = 256, 64  # kept of each tensor, and of each module
_DRAWS = {
    random: "random uniform randint randrange choice choices sample shuffle gauss",
    np.random: "random rand randn uniform normal randint choice binomial beta permutation shuffle",
}


class Recompute(Audit):
    check, phase = Mistake.RECOMPUTE, Phase.BACKWARD

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._recomputes, self._looks = False, 0
        self._first: dict[tuple[str, bool], list[Tensor]] = defaultdict(list)  # a module's inputs or outputs
        self._lines: dict[str, str] = {}  # of the checkpoint around each module
        self._again: set[str] = set()
        self._mismatch: tuple[str, float] | None = None
        self._drew_unsaved = False
        self._found: list[Finding] = []

    @contextmanager
    def forward(self) -> Iterator[None]:
        with self._hooked(self._keep):
            yield

    @contextmanager
    def backward(self, done: Backward) -> Iterator[None]:
        def noting(enter: Any, context: Any) -> Any:
            self._recomputes |= torch._C._current_graph_task_id() >= 0 and _checkpoint_around() is not None
            return enter(context)

        if not self._recomputes:
            with Patches({"torch.autograd.grad_mode.enable_grad.__enter__": lambda e: partial(noting, e)}):
                yield
            return
        looks = self._looks < _LOOKS
        buffers, states = (self._buffers(), self._random()) if looks else ({}, {})
        with self._hooked(self._compare), self._noting_draws() if looks else nullcontext():
            yield
        if looks:
            self._found += self._judged(buffers, states, done.line)
        self._looks, self._again, self._mismatch = self._looks + 1, set(), None
        self._first.clear()

    def examine(self) -> list[Finding]:
        found, self._found = self._found, []
        return found

    def _hooked(self, see: Any) -> ExitStack:
        """Hooks would be compiled into a compiled model, and counted by selective checkpointing."""
        with ExitStack() as hooks:
            if self._recomputes and self._looks < _LOOKS and not self.subject.spec.train.compile:
                for name, module in hookable(self.subject.modules.items()):
                    before = module.register_forward_pre_hook(lambda _, args, n=name: see(n, False, args))
                    after = module.register_forward_hook(lambda _, args, out, n=name: see(n, True, out))
                    hooks.enter_context(before)
                    hooks.enter_context(after)
            return hooks.pop_all()

    @contextmanager
    def _noting_draws(self) -> Iterator[None]:
        """From Python's and NumPy's generators, whose states also move with threads that load data."""

        def noting(draw: Any, *args: Any, **kwargs: Any) -> Any:
            self._drew_unsaved |= torch.is_grad_enabled() and torch._C._current_graph_task_id() >= 0
            return draw(*args, **kwargs)

        with ExitStack() as patches:
            for library, names in _DRAWS.items():
                for name in names.split():
                    draw = partial(noting, getattr(library, name))
                    patches.enter_context(temporary.attribute(library, name, draw))
            yield

    @suppress_errors
    def _keep(self, name: str, is_output: bool, values: Any) -> None:
        if not is_output and name not in self._lines:
            self._lines[name] = model_line(_checkpoint_around())
        if len(kept := self._first[name, is_output]) <= _MOST_CALLS:
            kept += _samples(values)

    @suppress_errors
    def _compare(self, name: str, is_output: bool, values: Any) -> None:
        self._again.add(name)
        first = self._first.get((name, is_output))
        if self._mismatch is None and first and len(first) <= _MOST_CALLS:
            for again in _samples(values):
                error = min(relative_error(again, each) for each in first)
                if error > thresholds.RECOMPUTED_ERROR:
                    self._mismatch = name if is_output else name.rpartition(".")[0], error

    def _buffers(self) -> dict[tuple[str, str], Tensor]:
        return {
            (name, key): sample(local(buffer), _VALUES)
            for name, module in self.subject.modules.items()
            for key, buffer in module._buffers.items()
            if buffer is not None and not buffer.is_complex()
        }

    def _random(self) -> dict[str, Any]:
        """Of torch's generators, and the model's own."""
        device = self.subject.ranks.device
        own = (value for module in self.subject.names for value in vars(module).values())
        private = [repr(generator_state(each)) for each in own if isinstance(each, GENERATORS[1:])]
        return {
            "private": private,
            "torch": randomness.capture(device)["cuda" if device.type == "cuda" else "torch"],
        }

    def _judged(
        self, buffers: dict[tuple[str, str], Tensor], states: dict[str, Any], line: str
    ) -> Iterator[Finding]:
        line = next((self._lines[name] for name in self._again if self._lines.get(name)), line)
        drew = self._drew_unsaved or not same_value(states, self._random())
        if self._mismatch or drew:
            module, error = self._mismatch or (self._dropout_that_ran_again(), 0.0)
            what = f"{module or 'the model'} gives values that differ by {error:.0%}" if error else ""
            what = " and ".join(filter(None, ["it draws new random numbers" if drew else "", what]))
            yield self.finding(
                f"When checkpointing runs the forward pass again, {what}. The gradient is that of another "
                "loss than the one that was computed.",
                "Leave preserve_rng_state on, and draw only from torch's own generator."
                if drew
                else "Pass the checkpointed function all that it reads, and keep no state in it.",
                self._lines.get(module) or line,
                module=module,
            )
        now = self._buffers()
        changed = [
            key for key, then in buffers.items() if not same_value(then.nan_to_num(), now[key].nan_to_num())
        ]
        # A hook may keep statistics of the gradients in a buffer.
        if changed := [key for key in changed if key[0] in self._again or not self._lines]:
            (module, key), others = changed[0], len({name for name, _ in changed}) - 1
            more = f", as are those of {others:,} more modules" if others else ""
            yield self.finding(
                f"Checkpointing runs {module or 'the model'} again, and its {key} is updated twice in each "
                f"step{more}. The model that is evaluated and saved differs from that of a plain run.",
                "Keep it out of the checkpointed part, or restore its buffers after the second run.",
                self._lines.get(module) or line,
                module=module,
            )

    def _dropout_that_ran_again(self) -> str:
        modules = self.subject.modules
        return next(
            (n for n, m in modules.items() if n in self._again and isinstance(m, nn.Dropout) and m.p), ""
        )


def _samples(values: Any) -> list[Tensor]:
    return [sample(local(tensor.detach()), _VALUES) for tensor in floats_in(values)[:1]]


def _checkpoint_around() -> FrameType | None:
    """The frame of torch's checkpoint, or of a custom function, which may be a checkpoint of one's own."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") not in (
        "torch.utils.checkpoint",
        "torch.autograd.function",
    ):
        frame = frame.f_back
    return frame
