"""A few numbers that stand for tensors. They are made on the device, and read when that is convenient."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from .readout import read_numbers
from .tensors import HALF, local

MODULUS = 2**31 - 1  # a prime, whose square an int64 holds
_LARGEST_FACTOR = 2**16  # of a value's bits, so that the sum of a row fits too
_MOST_HASHED = 2**20  # values of one tensor, as each takes 12 bytes meanwhile
_SAMPLED = 16
_REAL = (*HALF, torch.float32, torch.float64)
_SHORT_ROW = 16


def plain(tensor: Tensor) -> Tensor | None:
    """This rank's values, unless there are none, or they are of a kind on which ordinary ops may fail."""
    values = local(tensor)
    if type(values) not in (Tensor, nn.Parameter) or values.layout != torch.strided or values.is_nested:
        return None
    if values.is_meta or values.is_quantized or not values.numel():
        return None
    values = values.detach()
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def first_values(tensor: Tensor) -> Tensor | None:
    """Those of a sharded weight are in its first shard."""
    values = plain(tensor)
    if values is None:
        return None
    if values.is_contiguous():
        return values.as_strided((min(values.numel(), _SAMPLED),), (1,))
    return values[: math.ceil(_SAMPLED * len(values) / values.numel())].flatten()[:_SAMPLED]


class Samples:
    """Copies of short vectors, made without a wait for their device."""

    def __init__(self, vectors: Sequence[Tensor | None]) -> None:
        groups: dict[Any, dict[int, Tensor]] = defaultdict(dict)
        for index, vector in enumerate(vectors):
            if vector is not None:
                groups[vector.device, vector.dtype][index] = vector
        self._count = len(vectors)
        self._copies = [
            (torch.cat(list(group.values())), {index: vector.numel() for index, vector in group.items()})
            for group in groups.values()
        ]

    def read(self) -> list[list[float]]:
        vectors: list[list[float]] = [[] for _ in range(self._count)]
        for copy, lengths in self._copies:
            values, start = copy.tolist(), 0
            for index, length in lengths.items():
                vectors[index], start = values[start : start + length], start + length
        return vectors


def checksum_of_rows(tensors: Iterable[Tensor], rows: int, most_columns: int) -> Tensor | None:
    """The sum of a hash of each row, so that it is the same however the rows are ordered or shared out."""
    hashes: Tensor | None = None
    for place, values in enumerate(each for each in map(plain, tensors) if each is not None):
        has_rows = rows and values.dim() and len(values) % rows == 0
        table = values.reshape(rows if has_rows else 1, -1)
        columns = min(most_columns, math.ceil(_MOST_HASHED / len(table)))
        if table.shape[1] > columns:
            table = table[:, :: math.ceil(table.shape[1] / columns) | 1]
        own = (table.float().view(torch.int32) * _factors(place, table.shape[1], table.device)).sum(1)
        hashes = own if hashes is None else hashes + own.to(hashes.device)
    if hashes is None:
        return None
    return hashes.remainder_(MODULUS).square_().remainder_(MODULUS).sum(0, keepdim=True)


@lru_cache(maxsize=16)
def _factors(place: int, length: int, device: torch.device) -> Tensor:
    columns = (torch.arange(1, length + 1, device=device) * 1_540_483_477 + place * 668_265_263) % MODULUS
    return columns.square() % MODULUS % _LARGEST_FACTOR + 1


class Totals:
    """By name, the number of values, their sum and the sum of their squares, which add up over parts."""

    def __init__(self) -> None:
        self._parts: list[tuple[str, int, Tensor, Tensor]] = []

    def add(self, name: str, tensor: Tensor) -> bool:
        values = plain(tensor)
        if values is None or values.dtype not in _REAL:
            return False
        while values.dim() > 1 and values.shape[-1] < _SHORT_ROW and values.is_contiguous():
            values = values.flatten(-2)
        # Row by row, since one long sum in fp32 is too rough, and a copy in fp64 too large.
        dtype = torch.promote_types(values.dtype, torch.float32)
        total = values.sum(-1, dtype=dtype).sum(dtype=torch.float64)
        squares = torch.linalg.vector_norm(values, dim=-1, dtype=dtype).double().square().sum()
        self._parts.append((name, values.numel(), total, squares))
        return True

    def repeat_as(self, name: str) -> None:
        self._parts.append((name, *self._parts[-1][1:]))

    def read(self) -> list[tuple[str, int, float, float]]:
        numbers = iter(read_numbers([number for part in self._parts for number in part[2:]]))
        return [(name, count, next(numbers), next(numbers)) for name, count, _, _ in self._parts]
