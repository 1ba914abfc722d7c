"""A trial's step time, and its peak memory: from the allocator on a GPU, and by counting tensors on a CPU."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import astuple, replace
from itertools import zip_longest
from typing import Any

import torch
from torch import nn

from ..runtime.storage import StorageCounter, on_device
from ..runtime.tensors import size_in_bytes, sizes
from ..schema.records import Measurements, Memory
from ..watch.probe import At, Found, Probe
from ..watch.schedules import Pace
from ..watch.watch import Watch

_RETRIES = 12  # steps counted again because LayerDrop skipped a block


class Meter(Probe):
    """Counting is slow, so on a CPU it follows only a batch that is in some way the largest so far."""

    at = At.END_OF_STEP

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        subject = self.subject
        self.memory, self.largest_batch = Memory(0, 0, 0, 0, 0), list[int]()
        self._blocks = [block for block in subject.blocks if not isinstance(block, torch.jit.ScriptModule)]
        self._retries = _RETRIES
        self._on_gpu = subject.ranks.device.type == "cuda"
        self._offloaded = subject.spec.wrap.offload_params

    def applies(self) -> bool:
        return self.watch.schedule.meters

    def is_due(self) -> bool:
        # Beside a GPU's short step, adding up the parts of the peak is worth it only now and then.
        wanted = self.watch.is_due(Pace.UPDATES if self._on_gpu else Pace.EVERY_STEP)
        self._largest = list(map(max, zip_longest(sizes(self.watch.batch), self.largest_batch, fillvalue=0)))
        self.counting = wanted and not self._on_gpu and self._largest != self.largest_batch
        self._blocks_run: set[nn.Module] = set()
        self._counter = StorageCounter() if self.counting else None
        self._peaks = {"backward": 0, "update": 0}
        self._activations = 0
        self._measuring = (wanted and self._on_gpu) or self.counting
        self._state_before = self._optimizer_bytes() if self._measuring else 0
        return True

    def computing(self) -> AbstractContextManager[Any]:
        return self._timed("backward")

    def updating(self) -> AbstractContextManager[Any]:
        return self._timed("update")

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        with self._during(phase):
            start = time.perf_counter()
            yield
            if self._on_gpu:
                torch.cuda.synchronize()
            self.watch.seconds += math.nan if self.counting else time.perf_counter() - start

    @contextmanager
    def _during(self, phase: str) -> Iterator[None]:
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
            yield
            own = [tensor for tensor in self.watch.own_tensors if tensor.is_cuda]
            self._peaks[phase] = torch.cuda.max_memory_allocated() - size_in_bytes(own)
        elif self._counter is None or (phase == "update" and self._offloaded):
            yield
        else:
            with self._counter.counting():
                if phase == "backward":
                    on_device(*self._resident())
                self._counter.peak = self._counter.current
                yield
            self._peaks[phase] = self._counter.peak + self.subject.parallel.bucket_bytes()

    @contextmanager
    def forward(self) -> Iterator[None]:
        before = self._held()
        with ExitStack() as hooks:
            for block in self._blocks if self.counting else ():
                hooks.enter_context(block.register_forward_pre_hook(lambda m, _: self._blocks_run.add(m)))
            yield
        self._activations = max(self._activations, self._held() - before)

    def look(self) -> Found:
        self._add_up(self.watch.is_sound)
        if self.watch.last or self.measured.fault:
            self.memory = max(self.subject.ranks.gather(self.memory), key=lambda memory: memory.peak_bytes)
        return ()

    def complete(self, measured: Measurements) -> None:
        measured.memory = self.memory if self.memory.peak_bytes or not measured.traceback else None

    def state(self) -> dict[str, Any]:
        self.measured.memory = self.memory
        return {"largest_batch": self.largest_batch}

    def resume(self, state: dict[str, Any]) -> None:
        self.memory, self.largest_batch = self.measured.memory or self.memory, list(state["largest_batch"])

    def _add_up(self, applied: bool) -> None:
        if not self._measuring:  # a GPU's allocator gives the peak of every step, though not its parts
            self.memory = replace(self.memory, peak_bytes=max(self.memory.peak_bytes, *self._peaks.values()))
            return
        subject, state = self.subject, self._optimizer_bytes()
        # The first update makes the optimizer's state, which every later forward pass then carries.
        peak = max(self._peaks["backward"] + state - self._state_before, self._peaks["update"])
        tensors = {*subject.parallel.parameters.values(), *subject.updated.values()}
        parameters = size_in_bytes(list(subject.parallel.parameters.values()))
        gradients = size_in_bytes([tensor.grad for tensor in tensors]) + subject.parallel.bucket_bytes()
        kept = (0, 0) if self._offloaded else (parameters, gradients)
        self.memory = Memory(*map(max, astuple(self.memory), (peak, *kept, state, self._activations)))
        if applied and (self.ran_every_block or not self._retries):
            self.largest_batch = self._largest
        elif applied:
            self._retries -= 1

    @property
    def ran_every_block(self) -> bool:
        return len(self._blocks_run) == len(self._blocks)

    def _held(self) -> int:
        if self._on_gpu and self._measuring:
            return torch.cuda.memory_allocated()
        return self._counter.current if self._counter else 0

    def _optimizer_tensors(self) -> list[torch.Tensor]:
        subject = self.subject
        masters = [t for name, t in subject.updated.items() if t is not subject.parallel.parameters[name]]
        return [] if self._offloaded else masters + subject.optimizer_state()

    def _optimizer_bytes(self) -> int:
        return size_in_bytes(self._optimizer_tensors())

    def _resident(self) -> list[torch.Tensor]:
        subject = self.subject
        parameters = [] if self._offloaded else list(subject.parallel.parameters.values())
        return [*parameters, *subject.model.buffers(), *self._optimizer_tensors()]
