"""Counts the tensor memory that a GPU would hold, for real or fake tensors on a CPU."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, UntypedStorage

from ..tap.ops import seeing_ops
from ..tap.patches import Patches
from .tensors import local


class StorageCounter:
    """Sits above the emulated kernels, so their fp32 temporaries are not counted."""

    active: ClassVar["StorageCounter | None"] = None

    def __init__(self) -> None:
        self.current = 0
        self.peak = 0
        self.paused = False
        self._held: dict[int, tuple[int, weakref.ref[UntypedStorage]]] = {}

    def add(self, storage: UntypedStorage) -> None:
        key = id(storage)
        self.forget(key)
        self._held[key] = (storage.nbytes(), weakref.ref(storage, lambda _: self.forget(key)))
        self.current += storage.nbytes()
        self.peak = max(self.peak, self.current)

    def forget(self, key: int) -> None:
        self.current -= self._held.pop(key, (0, None))[0]

    def _count(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.namespace == "prim":  # a fake tensor's device, asked for several times an op
            return func(*args)
        result = func(*args, **kwargs)
        if not self.paused:
            given = {id(_storage(tensor)) for tensor in operands(*args, *kwargs.values())}
            for tensor in operands(result):
                if id(storage := _storage(tensor)) not in given and tensor.device.type != "meta":
                    self.add(storage)
        self.saw(func, args, kwargs, result)
        return result

    def _resize(self, resize: Any, storage: UntypedStorage, size: int) -> Any:
        result = resize(storage, size)
        if not self.paused:
            self.add(storage)
        return result

    def saw(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Called after each op, for a subclass that counts more than memory."""

    @contextmanager
    def counting(self) -> Iterator[None]:
        resizing = Patches({"torch.UntypedStorage.resize_": lambda resize: partial(self._resize, resize)})
        StorageCounter.active = self
        try:
            with resizing, seeing_ops(self._count, on_shards=True, higher_order=True):
                yield
        finally:
            StorageCounter.active = None


def operands(*values: Any) -> list[Tensor]:
    """The tensors among an op's arguments or results. It runs for every op, and `tensors_in` is slower."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += operands(*value)
    return found


def _storage(tensor: Tensor) -> UntypedStorage:
    return local(tensor).untyped_storage()


@contextmanager
def off_device() -> Iterator[None]:
    """Tensors made here would be on the host, or would not exist, beside a GPU."""
    counter = StorageCounter.active
    if counter is None:
        yield
        return
    was_paused, counter.paused = counter.paused, True
    try:
        yield
    finally:
        counter.paused = was_paused


def on_device(*tensors: Tensor) -> None:
    counter = StorageCounter.active
    if counter and not counter.paused:
        for tensor in tensors:
            counter.add(_storage(tensor))


def moved_to_host(tensor: Tensor) -> None:
    if StorageCounter.active:
        StorageCounter.active.forget(id(_storage(tensor)))
