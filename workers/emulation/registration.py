"""Replacing one of torch's own kernels."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._C._dynamo import eval_frame


def overload(name: str) -> Any:
    packet, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), variant or "default")


def replace(
    library: torch.library.Library, name: str, kernel: Callable[..., Any], key: str, **how: Any
) -> None:
    # Inside a compiled function, a kernel would otherwise be compiled as if it were the model's own code.
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is overridden, which is the point
        library.impl(name, kernel, key, **how)


def intercept(library: torch.library.Library, name: str, kernel: Callable[..., Any]) -> None:
    """Puts `kernel` in front of the CPU's own, which it is handed as its first argument."""
    call = torch.library.get_kernel(overload(name), "CPU").call_boxed

    def intercepted(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        return kernel(partial(call, keyset), *args, **kwargs)

    replace(library, name, intercepted, "CPU", with_keyset=True)
