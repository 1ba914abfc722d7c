"""Makes a model's own CUDA autocast guards act on the CPU.

`autocast("cuda", enabled=False)`, `custom_fwd(device_type="cuda")` and `is_autocast_enabled()` ignore
CPU tensors, so without this a model that already protects itself would look broken.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch.amp import autocast_mode


def _here(device_type: str) -> str:
    return "cpu" if device_type == "cuda" else device_type


def _on_cpu(function: Callable[..., Any], arguments: int) -> Callable[..., Any]:
    """With its device type left out, such a function means CUDA."""

    def redirected(*args: Any, **kwargs: Any) -> Any:
        device_type = kwargs.get("device_type", args[0] if len(args) > arguments else "cuda")
        return function(_here(device_type), *args[len(args) - arguments :])

    return redirected


@contextmanager
def redirected() -> Iterator[None]:
    initialise, cast = torch.autocast.__init__, autocast_mode._cast
    get_dtype = _on_cpu(torch.get_autocast_dtype, 0)

    @wraps(initialise)
    def initialise_on_cpu(
        self: torch.autocast, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        device_type = _here(device_type)
        # CUDA takes fp32 as an autocast dtype and widens inputs to it. A CPU would switch autocast off.
        to_fp32 = device_type == "cpu" and (dtype or get_dtype("cpu")) is torch.float32
        initialise(self, device_type, torch.float16 if to_fp32 else dtype, *args, **kwargs)
        if to_fp32:
            self.fast_dtype = torch.float32

    replacements = (
        (torch.autocast, "__init__", initialise_on_cpu),
        (torch, "is_autocast_enabled", _on_cpu(torch.is_autocast_enabled, 0)),
        (torch, "set_autocast_enabled", _on_cpu(torch.set_autocast_enabled, 1)),
        (torch, "get_autocast_dtype", get_dtype),
        (torch, "get_autocast_gpu_dtype", get_dtype),
        (torch, "set_autocast_dtype", _on_cpu(torch.set_autocast_dtype, 1)),
        (autocast_mode, "_cast", lambda value, device_type, dtype: cast(value, _here(device_type), dtype)),
    )
    with ExitStack() as stack:
        stack.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
        torch.set_autocast_dtype("cpu", torch.float16)  # CUDA's default
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        yield
