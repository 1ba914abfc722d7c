"""Replacing one of torch's own kernels."""

import warnings
from collections.abc import Callable
from typing import Any

import torch


def overload(name: str) -> Any:
    packet, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), variant or "default")


def replace(
    library: torch.library.Library, name: str, kernel: Callable[..., Any], key: str, **how: Any
) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is overridden, which is the point
        library.impl(name, kernel, key, **how)
