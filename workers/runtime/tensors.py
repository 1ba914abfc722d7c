"""Reaching the tensors inside batches, module outputs, optimizers and sharded parameters."""

import copy
import dataclasses
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

HALF = (torch.float16, torch.bfloat16)
_MOST_ROWS, _VALUES_OF_A_ROW = 64, 1024
_HOLD_NOTHING = frozenset((type(None), bool, int, float, str))  # most values, and slow to rule out otherwise


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtypes_of(tensors: Iterable[Tensor]) -> list[str]:
    return sorted({dtype_name(tensor.dtype) for tensor in tensors if tensor.is_floating_point()})


def _fields_of(record: Any) -> dict[str, Any]:
    """As they are stored: a model's config may refuse to give one."""
    names = [field.name for field in dataclasses.fields(record)]
    stored = getattr(record, "__dict__", None) or {name: getattr(record, name, None) for name in names}
    return {name: stored[name] for name in names if name in stored}


def tensors_in(value: Any) -> Iterator[Tensor]:
    if type(value) in _HOLD_NOTHING:
        return
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in(list(_fields_of(value).values()))


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each with its path, such as `labels.0.boxes`. A bare tensor is called `batch`."""
    if isinstance(value, Tensor):
        yield name or "batch", value
        return
    members: Mapping[Any, Any] = {}
    if isinstance(value, list | tuple):
        members = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=False))
    elif isinstance(value, Mapping):
        members = value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        members = _fields_of(value)
    for key, member in members.items():
        yield from named_tensors(member, f"{name}.{key}" if name else str(key))


def floats_in(value: Any) -> list[Tensor]:
    """The dense, non-empty floating tensors: those whose values can be measured."""
    return [
        tensor
        for tensor in tensors_in(value)
        if tensor.is_floating_point() and tensor.layout == torch.strided and not tensor.is_nested
        if tensor.numel()
    ]


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of the containers, of the same types, with each tensor changed."""
    if type(value) in _HOLD_NOTHING:
        return value
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple.__new__(type(value), (map_tensors(change, item) for item in value))
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return type(value)([map_tensors(change, item) for item in value])
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = map_tensors(change, item)
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for name, member in _fields_of(value).items():
            object.__setattr__(record, name, map_tensors(change, member))
        return record
    return value


def widen(value: Any) -> Any:
    """The same value, with each 16-bit tensor in fp32."""
    return map_tensors(lambda tensor: tensor.float() if tensor.dtype in HALF else tensor, value)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """The dense values that this rank holds, sharing memory with `tensor`."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor._values() if tensor.is_sparse else tensor


def is_finite(tensor: Tensor) -> bool:
    """Whether all of its values are. Its extremes tell ten times sooner than `isfinite`."""
    if not tensor.is_floating_point() or not tensor.numel():
        return bool(tensor.isfinite().all())
    values = tensor.detach()
    return math.isfinite(values.amax()) and math.isfinite(values.amin())


def size_of(tensor: Tensor) -> Tensor:
    """The norm of this rank's part, in at least fp32."""
    values = local(tensor.detach())
    return torch.linalg.vector_norm(values, dtype=torch.float32 if values.dtype in HALF else None)


def size_in_bytes(tensors: Any) -> int:
    return sum(local(tensor).numel() * tensor.element_size() for tensor in tensors_in(tensors))


def sample(tensor: Tensor, most: int = 16384) -> Tensor:
    """Evenly spread fp32 values. An odd stride keeps them from all falling in one channel."""
    flat = tensor.detach().reshape(-1)
    return flat[:: (flat.numel() // most) | 1].to(torch.float32, copy=True)


def masked(actual: Tensor, expected: Tensor) -> Tensor:
    """Where both hold a mask or the same non-finite value. Each format has its own lowest number."""
    low = (actual < -3e4) & (expected < -3e4) & ((expected < -1e30) | actual.isinf())
    return low | (actual.isinf() & (actual == expected)) | (actual.isnan() & expected.isnan())


def relative_error(actual: Tensor, expected: Tensor, noise: float = 0.0) -> float:
    """The norm of the difference over the norm expected, leaving out masks.

    It is 1 for another shape, for a value that only one has finite, and for any above `noise` where all
    should be zero.
    """
    if actual.shape != expected.shape:
        return 1.0
    actual, expected = actual.double(), expected.double()
    if not (is_finite(actual) and is_finite(expected)) or (expected < -1e30).any():
        left_out = masked(actual, expected)
        actual, expected = actual.masked_fill(left_out, 0), expected.masked_fill(left_out, 0)
    difference, scale = float((actual - expected).norm()), float(expected.norm())
    if not math.isfinite(difference):
        return 1.0
    return difference / scale if scale else float((actual.abs() > noise).any())


def rounding_error(actual: Tensor, exact: Tensor) -> float:
    """The relative error of a value on its way through a model, where that tells how it was rounded.

    A near tie changes shapes, zeros give no scale, and an inf may be harmless. If any of these matters,
    the values after it are wrong too.
    """
    if actual.shape != exact.shape:
        return 0.0
    finite = actual.isfinite() & exact.isfinite()
    return relative_error(actual.where(finite, 0), exact.where(finite, 0), noise=math.inf)


def hashes_of_rows(batch: Any) -> list[int]:
    """Of the first rows, for comparing within one run."""
    tensors = [t for t in tensors_in(batch) if t.dim() and t.numel() and t.layout == torch.strided]
    rows = len(tensors[0]) if tensors else 0
    hashes = [0] * min(rows, _MOST_ROWS)
    for tensor in (tensor for tensor in tensors if len(tensor) == rows):
        values = local(tensor.detach())[:_MOST_ROWS].reshape(len(hashes), -1)
        values = values[:, :: (values.shape[1] // _VALUES_OF_A_ROW) | 1].cpu()
        raw = values.flatten().clone().view(torch.uint8).view(len(hashes), -1).numpy()
        hashes = list(map(zlib.crc32, raw, hashes))
    return hashes


def elements(batch: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(batch))


def sizes(batch: Any) -> list[int]:
    """The number of elements in all, and then in each tensor."""
    return [elements(batch), *(tensor.numel() for tensor in tensors_in(batch))]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
