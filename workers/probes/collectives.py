"""Notes the collectives that a model or its loss calls itself, through which autograd passes no gradient."""

import sys
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..diagnosis.source_lines import is_model_code, model_line
from ..runtime.tensors import floats_in
from ..tap.ops import is_observing, seeing_calls

_PLUMBING = ("torch.overrides", "torch.distributed.distributed_c10d", "torch.distributed.c10d_logger")


class Collectives:
    def __init__(self) -> None:
        self.calls: list[tuple[str, str]] = []  # each one's name and line; those that cut a graph come first

    def noting(self) -> AbstractContextManager[Any]:
        return seeing_calls(self._note)

    def _note(self, func: Any, args: Any, kwargs: Any) -> Any:
        is_collective = getattr(func, "__module__", None) == "torch.distributed.distributed_c10d"
        # Inside an autograd.Function, which can pass the gradient on itself, grad mode is off.
        if is_collective and torch.is_grad_enabled() and (values := floats_in((args, kwargs))):
            frame: Any = sys._getframe(1)
            while frame.f_globals["__name__"] in _PLUMBING or is_observing(frame):
                frame = frame.f_back
            if is_model_code(frame):
                cuts = any(value.requires_grad for value in values)
                self.calls.insert(0 if cuts else len(self.calls), (func.__name__, model_line(frame)))
        return func(*args, **kwargs)
