"""Keeps what enters a step for a replay, within a fixed size on the GPU and on the host."""

import weakref
from functools import cached_property, partial

from torch import Tensor

from ..runtime import free_memory
from ..runtime.tensors import size_in_bytes

_ON_THE_CARD = 2**26  # bytes, of all steps together. What is beyond goes to the host
_ON_THE_HOST, _HOST_SHARE = 2**32, 1 / 8  # bytes at most, and of the room that there is at first
_TOO_SMALL_TO_COUNT, _LARGEST_COPY = 2**12, 2**26


class KeptInputs:
    def __init__(self) -> None:
        self.on_the_card = self.on_the_host = 0
        self._large: dict[int, tuple[weakref.ref[Tensor], int, Tensor]] = {}  # a loop may use one each step

    @cached_property
    def host_limit(self) -> float:
        return min(_ON_THE_HOST, _HOST_SHARE * free_memory.on_the_host())

    def keep(self, tensor: Tensor) -> Tensor:
        """Its present values, or only its shape if there is no room for them."""
        size, values = size_in_bytes(tensor), tensor.detach()
        if size <= _TOO_SMALL_TO_COUNT:
            return values.clone()
        if not tensor.is_cpu and self.on_the_card + size <= _ON_THE_CARD:
            return self._counted(values.clone(), "on_the_card", size)
        version = -1 if tensor.is_inference() else tensor._version
        if (known := self._large.get(id(tensor))) and known[1] == version:
            return known[2]
        if self.on_the_host + size > self.host_limit:
            return values.to("meta")
        kept = self._counted(values.to("cpu", copy=size <= _LARGEST_COPY), "on_the_host", size)
        if size > _LARGEST_COPY:
            self._large[id(tensor)] = weakref.ref(tensor, partial(self._large.pop, id(tensor))), version, kept
        return kept

    def _counted(self, kept: Tensor, place: str, size: int) -> Tensor:
        def add(count: int) -> None:
            setattr(self, place, getattr(self, place) + count)

        add(size)
        weakref.finalize(kept, add, -size).atexit = False
        return kept
