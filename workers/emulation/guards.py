"""Makes a model's own CUDA autocast guards act on the CPU.

`autocast("cuda", enabled=False)`, `custom_fwd(device_type="cuda")` and `is_autocast_enabled()` ignore
CPU tensors, so without this a model that already protects itself would look broken.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ..tap.patches import Patches, Replace


def _here(device_type: str) -> str:
    return "cpu" if device_type == "cuda" else device_type


def _on_cpu(function: Callable[..., Any], arguments: int = 0) -> Callable[..., Any]:
    """With its device type left out, such a function means CUDA."""

    def redirected(*args: Any, **kwargs: Any) -> Any:
        device_type = kwargs.get("device_type", args[0] if len(args) > arguments else "cuda")
        return function(_here(device_type), *args[len(args) - arguments :])

    return redirected


def _initialising_on_cpu(initialise: Callable[..., None]) -> Callable[..., None]:
    def on_cpu(self: torch.autocast, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        device_type = _here(device_type)
        # CUDA takes fp32 as an autocast dtype and widens inputs to it. A CPU would switch autocast off.
        to_fp32 = device_type == "cpu" and (dtype or torch.get_autocast_dtype("cpu")) is torch.float32
        initialise(self, device_type, torch.float16 if to_fp32 else dtype, *args, **kwargs)
        if to_fp32:
            self.fast_dtype = torch.float32

    return on_cpu


def _casting_on_cpu(cast: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, device_type, dtype: cast(value, _here(device_type), dtype)


@contextmanager
def redirected() -> Iterator[None]:
    get_dtype, before = _on_cpu(torch.get_autocast_dtype), torch.get_autocast_dtype("cpu")
    replacements: dict[str, Replace] = {
        "torch.autocast.__init__": _initialising_on_cpu,
        "torch.is_autocast_enabled": _on_cpu,
        "torch.set_autocast_enabled": partial(_on_cpu, arguments=1),
        "torch.get_autocast_dtype": _on_cpu,
        "torch.get_autocast_gpu_dtype": lambda _: get_dtype,
        "torch.set_autocast_dtype": partial(_on_cpu, arguments=1),
        "torch.amp.autocast_mode._cast": _casting_on_cpu,
    }
    torch.set_autocast_dtype("cpu", torch.float16)  # CUDA's default
    try:
        with Patches(replacements):
            yield
    finally:
        torch.set_autocast_dtype("cpu", before)
