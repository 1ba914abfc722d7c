"""Virtual memory for tensors: keeps what ops make within a budget, and the rest in a temporary file.

It lets one rank replay a model whose fp32 copy it has no room for. A tensor that is paged out keeps its
shape and its place in the graph; only its storage is emptied, as FSDP empties a gathered weight's.
"""

import ctypes
import gc
import os
import tempfile
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import torch
from torch import Tensor, UntypedStorage

from ..tap.ops import seeing_calls, seeing_ops, unseen_calls, unseen_ops
from . import free_memory
from .tensors import tensors_in

_SMALLEST_PAGE = 2**14  # bytes
_MOST_UNFLUSHED, _AMPLE = 2**24, 16  # bytes; times the budget
# These read a tensor's memory without an op.
_READERS = {
    "tolist",
    "numpy",
    "data_ptr",
    "__array__",
    "__deepcopy__",
    "__reduce_ex__",
    "__repr__",
    "__dlpack__",
}


@dataclass
class _Page:
    storage: weakref.ref[UntypedStorage]
    size: int
    offset: int | None = None  # in the file, while it is paged out
    stays_out: bool = False  # nothing reads it but under the pager


class Pager:
    """With a budget of None it does nothing. Once its disk has been full, `paging` raises that error."""

    def __init__(self, budget: int | None) -> None:
        self.budget = budget
        self._guard, self._unflushed = free_memory.HostGuard(), 0
        self._failure: OSError | None = None
        self._pages: dict[int, _Page] = {}
        self._resident: OrderedDict[int, _Page] = OrderedDict()  # the least recently used first
        self._held = self._file_size = self._depth = 0
        self._free: dict[int, list[int]] = defaultdict(list)  # offsets, by size

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def adopt(self, tensor: Tensor) -> Tensor:
        """Takes a tensor that nobody else holds. From now on, read it only inside `paging`."""
        if self.budget is None:
            return tensor
        if not tensor.untyped_storage().resizable():  # such as a mapped file's
            tensor = tensor.clone()
        with self._noting_failure():  # other ranks may be waiting in a collective, so `paging` raises it
            if not self._failure:
                self.use(tensor, track=True)
        if page := self._pages.get(id(tensor.untyped_storage())):
            page.stays_out = True
        return tensor.new_zeros(()).expand(tensor.shape) if self._failure else tensor

    def adopt_copy(self, tensor: Tensor) -> Tensor:
        """The same for one that may be the run's own, on the host."""
        return tensor.cpu() if self.budget is None else self.adopt(tensor.to("cpu", copy=True))

    @contextmanager
    def paging(self) -> Iterator[None]:
        if self.budget is None or self._depth:
            yield
            return
        self._raise_failure()
        self._depth += 1
        try:
            with seeing_ops(self._run_op, higher_order=True), seeing_calls(self._run_call):
                yield
            self._raise_failure()  # a replay takes any error for its step's own
        finally:
            self._depth -= 1
            self._settle()

    def _run_op(self, func: Any, args: Any, kwargs: Any) -> Any:
        self.use((args, kwargs))
        result = func(*args, **kwargs)
        self.use(result, track=True, besides=(args, kwargs))
        self._guard(result)
        return result

    def _run_call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if getattr(func, "__name__", "") in _READERS:
            self.use(args)
        return func(*args, **kwargs)

    def _raise_failure(self) -> None:
        if self._failure:
            raise OSError(*self._failure.args)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failure = OSError(*error.args)

    def _settle(self) -> None:
        """What outlives a replay, such as a cache that the recipe filled, must be whole again."""
        gc.collect()
        for page in list(self._pages.values()):
            if page.stays_out and page.offset is None:
                with self._noting_failure():
                    self._page_out(page)
        for key, page in list(self._pages.items()):
            if not page.stays_out:
                self._page_in(page)
                self._forget(key)

    def use(self, tensors: Any, track: bool = False, besides: Any = ()) -> None:
        """Makes these resident, at the expense of others. `track` also takes on the new ones among them."""
        given, needed = set(map(id, _storages(besides))), set()
        for storage in _storages(tensors):
            key = id(storage)
            if track and key not in given and key not in self._pages:
                self._track(storage)
            if page := self._pages.get(key):
                self._page_in(page)
                self._resident.move_to_end(key)
                needed.add(key)
        while self._held > (self.budget or 0) and (oldest := next(iter(self._resident))) not in needed:
            with self._noting_failure():
                self._page_out(self._resident[oldest])
            self._raise_failure()

    def _track(self, storage: UntypedStorage) -> None:
        if storage.nbytes() >= _SMALLEST_PAGE and storage.resizable():
            key = id(storage)
            page = _Page(weakref.ref(storage, lambda _: self._forget(key)), storage.nbytes())
            self._pages[key] = self._resident[key] = page
            self._held += page.size

    def _forget(self, key: int) -> None:
        page = self._pages.pop(key, None)
        if page and page.offset is not None:
            self._free[page.size].append(page.offset)
        elif self._resident.pop(key, None) and page:
            self._held -= page.size

    def _page_out(self, page: _Page) -> None:
        storage = page.storage()
        if storage is None:
            return
        if not storage.resizable() or storage.nbytes() != page.size:  # NumPy shares it, or an op resized it
            self._forget(id(storage))
            return
        offset = self._free[page.size].pop() if self._free[page.size] else self._file_size
        with unseen_ops():
            host = storage.cpu()
            self._file.seek(offset)
            self._file.write(_memory(host))
            self._file.flush()  # so that a full disk is known while the values still exist
            storage.resize_(0)
        self._unflushed += page.size
        if self._unflushed > _MOST_UNFLUSHED:
            self._give_memory_back()
        self._file_size, page.offset = max(self._file_size, offset + page.size), offset
        del self._resident[id(storage)]
        self._held -= page.size

    def _give_memory_back(self) -> None:
        """A container is charged for what is not yet on the disk, and for what the allocator has kept."""
        self._unflushed = 0
        if free_memory.on_the_host() < _AMPLE * max(self.budget or 0, _MOST_UNFLUSHED):
            os.fsync(self._file.fileno())
            free_memory.trim(self._file.fileno())

    def _page_in(self, page: _Page) -> None:
        storage = page.storage()
        if storage is None or page.offset is None:
            return
        with unseen_ops():
            storage.resize_(page.size)
            host = storage if storage.device.type == "cpu" else UntypedStorage(page.size)
            self._file.seek(page.offset)
            self._file.readinto(_memory(host))  # type: ignore[attr-defined]
            if host is not storage:
                storage.copy_(host)
        self._free[page.size].append(page.offset)
        page.offset = None
        self._resident[id(storage)] = page
        self._held += page.size


def _memory(storage: Any) -> Any:
    """Not through NumPy, which would make the storage unresizable."""
    return (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())


def _storages(value: Any) -> list[UntypedStorage]:
    with unseen_calls():
        return [
            tensor.untyped_storage()
            for tensor in tensors_in(value)
            if tensor.is_floating_point() and tensor.layout is torch.strided and not tensor.is_meta
            if type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_nested
        ]
