"""Whether fp32 products and convolutions really run in fp32. By default cuDNN uses TF32."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from ...errors import CannotRun
from ..tap.patches import Patches, Replace, current

_backends: Any = torch.backends
_ON_A_GPU = (_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn)
_ON_A_CPU = (_backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn)  # which may use bf16
_SETTERS = {
    target: current(target)
    for target in (
        "torch._C._set_float32_matmul_precision",
        "torch._C._set_cublas_allow_tf32",
        "torch._C._set_cudnn_allow_tf32",
        "torch._C._set_fp32_precision_setter",
        "torch.backends.cudnn.allow_tf32.setter",
    )
}


@contextmanager
def fp32_products(tf32: bool) -> Iterator[None]:
    """Switches TF32 on, or else keeps it off, though a recipe's loss may switch it on at every call."""
    with _switching(allowed=True), _flags_set(tf32), _switching(allowed=tf32):
        yield


def _switching(allowed: bool) -> Patches:
    """Allowing goes back to torch's own setters, as an outer call may have forbidden them."""

    def replace(target: str) -> Replace:
        return lambda _: _SETTERS[target] if allowed else _ignore

    return Patches({target: replace(target) for target in _SETTERS})


def _ignore(*arguments: Any) -> None:
    pass


@contextmanager
def _flags_set(tf32: bool) -> Iterator[None]:
    """torch has an older and a newer set of flags, and reading the older raises once the two disagree."""
    flags = (*_ON_A_GPU, *_ON_A_CPU)
    newer, older = [flag.fp32_precision for flag in flags], _older_flags()
    _set_older_flags("high" if tf32 else "highest", tf32)
    for flag in flags:
        flag.fp32_precision = "tf32" if tf32 and flag in _ON_A_GPU else "ieee"
    try:
        if _backends.cuda.matmul.allow_tf32 != tf32:
            raise CannotRun("TF32 cannot be switched here. Is TORCH_ALLOW_TF32_CUBLAS_OVERRIDE set?")
        yield
    finally:
        _set_older_flags(*older)
        for flag, value in zip(flags, newer, strict=True):
            flag.fp32_precision = value


def _older_flags() -> tuple[str, bool]:
    matmul, cudnn = "highest", True  # their defaults, which code that uses the newer flags leaves alone
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn = _backends.cudnn.allow_tf32
    return matmul, cudnn


def _set_older_flags(matmul: str, cudnn: bool) -> None:
    torch.set_float32_matmul_precision(matmul)
    _backends.cudnn.allow_tf32 = cudnn
