"""Hands each of torch's calls, or each op below autograd, to a handler, which returns its result.

An observer is a context manager that can be entered any number of times. While its handler runs, it is off.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # of the function, its args and its kwargs

# Context managers that hide what runs inside them from every observer of that kind.
unseen_calls = torch._C.DisableTorchFunction
unseen_ops = _disable_current_modes


class _Calls(TorchFunctionMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self.handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(func, args, kwargs or {})


class _Ops(TorchDispatchMode):
    def __init__(self, handler: Handler, on_shards: bool, higher_order: bool) -> None:
        super().__init__()
        self.handler, self.on_shards = handler, on_shards
        self.supports_higher_order_operators = higher_order

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.on_shards:
            for kind in types:
                if kind.__name__ == "DTensor":
                    return NotImplemented  # it then turns this into ops on its local parts
            # Sharded tensors work out shapes under a fake mode of their own.
            if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
                return func(*args, **(kwargs or {}))
        return self.handler(func, args, kwargs or {})


class _OpsHiddenFromTheCompiler(_Ops):
    __torch_dispatch__ = torch._disable_dynamo(vars(_Ops)["__torch_dispatch__"], recursive=True)


def seeing_calls(handler: Handler) -> AbstractContextManager[Any]:
    """Sees torch's functions as the model calls them, but not the calls that they make in turn."""
    return _Calls(handler)


def seeing_ops(
    handler: Handler, *, on_shards: bool = False, higher_order: bool = False, may_compile: bool = True
) -> AbstractContextManager[Any]:
    """Sees the kernels that run, in the backward pass too.

    With `on_shards`, it sees the ops on a sharded tensor's local part, in place of the op on the whole.
    With `higher_order`, it also gets such ops as `cond`, which torch otherwise refuses to run.
    Without `may_compile`, it saves the guard that keeps the compiler out of the handler at every op.
    """
    return (_OpsHiddenFromTheCompiler if may_compile else _Ops)(handler, on_shards, higher_order)


def keep_underneath(observer: AbstractContextManager[Any], on: bool) -> None:
    """Switches an observer of calls on or off, outside any `with`.

    It stays below other code's modes, which pop whatever is on top, but above a default device.
    """
    stack = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    modes = [mode for mode in reversed(stack) if mode is not observer]
    if on:
        modes.insert(sum(isinstance(mode, DeviceContext) for mode in modes), observer)
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def is_observing(frame: FrameType) -> bool:
    """Whether a frame is an observer's or its handler's, which a search for an op's caller passes over."""
    if frame.f_code.co_name in ("__torch_function__", "__torch_dispatch__"):
        return True
    return frame.f_back is not None and frame.f_back.f_globals is globals()
