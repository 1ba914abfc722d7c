"""Finds the custom autograd Function whose forward is running, among the callers' frames."""

import inspect
import traceback
from types import CodeType, FrameType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, Function

# None from torch 2.14 on, whose `apply` is written in C and leaves no frame.
_APPLY = getattr(Function.apply, "__code__", None)


def running_function() -> tuple[Any, tuple[Any, ...], FrameType | None] | None:
    """Its class, its arguments, and the frame that applied it.

    Of classes that share a forward with no context, it may give any: only the result's `grad_fn` can tell.
    """
    if torch._C._is_fwd_grad_enabled():  # `apply` turns it off, and a mere `no_grad` does not
        return None
    without_context = {} if _APPLY else _with_a_setup_context(Function)
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is _APPLY:
            return frame.f_locals["cls"], frame.f_locals["args"], frame
        if _APPLY is None:
            names, rest, _, values = inspect.getargvalues(frame)
            given = [*map(values.get, names), *(values.get(rest, ()) if rest else ())]
            if given and isinstance(given[0], BackwardCFunction):
                kind = given[0]._forward_cls  # type: ignore[attr-defined]
                if frame.f_code is getattr(kind.forward, "__code__", None):
                    return kind, tuple(given[1:]), frame.f_back
            elif frame.f_code in without_context:
                return without_context[frame.f_code], tuple(given), frame.f_back
    return None


def _with_a_setup_context(base: type[Function]) -> dict[CodeType, type[Function]]:
    """By the code of their forward."""
    found: dict[CodeType, type[Function]] = {}
    for kind in base.__subclasses__():
        found |= _with_a_setup_context(kind)
        if kind.setup_context is not Function.setup_context and hasattr(kind.forward, "__code__"):
            found[kind.forward.__code__] = kind
    return found
