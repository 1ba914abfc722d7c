"""Notes what a loop calls beside its passes and updates: clipping, `eval`, schedulers and loaders."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.utils.data import IterableDataset

from ..diagnosis.source_lines import calling_line
from ..runtime.conduct import Clipping, Conduct, Loaded, Loader
from ..runtime.tensors import hashes_of_rows
from ..tap.patches import Replace
from .recorder import Recorder

_MOST_CLIPPINGS = 4096  # between two updates
_MOST_LOADERS, _BATCHES_OF_A_WORKER = 4, 8


class SideCalls:
    def __init__(self, conduct: Conduct, recorder: Recorder, shield: AbstractContextManager[Any]) -> None:
        self.scaler: GradScaler | None = None  # that scaled the latest loss
        self.clippings: list[Clipping] = []
        self._conduct, self._recorder, self._shield = conduct, recorder, shield
        self._loaders: WeakKeyDictionary[Any, Loader | None] = WeakKeyDictionary()

    def patches(self) -> dict[str, Replace]:
        return {
            "torch.nn.utils.clip_grad._clip_grads_with_norm_": self._clip_by_norm,
            "torch.nn.utils.clip_grads_with_norm_": self._clip_by_norm,
            "torch.nn.utils.clip_grad.clip_grad_value_": self._clip_by_value,
            "torch.nn.utils.clip_grad_value_": self._clip_by_value,
            "torch.nn.Module.eval": self._noting(self._note_eval),
            "torch.optim.lr_scheduler.LRScheduler.step": self._noting(self._note_schedule),
            "torch.utils.data.dataloader._MultiProcessingDataLoaderIter._process_data": self._noting(
                self._note_batch
            ),
        }

    def _noting(self, note: Callable[..., None]) -> Replace:
        def replace(original: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                self._quietly(note, *args)
                return original(*args, **kwargs)

            return call

        return replace

    def _quietly(self, note: Callable[..., None], *args: Any) -> None:
        if not self._recorder.stands_aside():
            with self._recorder.paused(), self._shield:
                note(*args)

    def _clip_by_norm(self, original: Any) -> Any:
        def clip(parameters: Any, max_norm: float, total_norm: Tensor, *args: Any, **kwargs: Any) -> Any:
            parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            self._quietly(self._note_clipping, parameters, max_norm, total_norm)
            return original(parameters, max_norm, total_norm, *args, **kwargs)

        return clip

    def _clip_by_value(self, original: Any) -> Any:
        def clip(parameters: Any, clip_value: float, *args: Any, **kwargs: Any) -> Any:
            parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            self._quietly(self._note_clipping, parameters, clip_value, None)
            return original(parameters, clip_value, *args, **kwargs)

        return clip

    def _note_clipping(self, parameters: list[Tensor], limit: float, norm: Tensor | None) -> None:
        states = self.scaler._per_optimizer_states.values() if self.scaler else ()
        unscaled = any(state["stage"] is OptState.UNSCALED for state in states)
        graded = sum(parameter.grad is not None for parameter in parameters)
        line, passes = calling_line(sys._getframe(), "clip"), self._conduct.passes
        self.clippings.append(Clipping(float(limit), norm, parameters, graded, passes, line, unscaled))
        del self.clippings[:-_MOST_CLIPPINGS]

    def _note_eval(self, module: torch.nn.Module) -> None:
        self._conduct.eval_lines[module] = calling_line(sys._getframe(), "eval")

    def _note_schedule(self, *_: Any) -> None:
        self._conduct.schedule_line = calling_line(sys._getframe(), "^step$")

    def _note_batch(self, source: Any, batch: Any, worker: int | None = None) -> None:
        if worker is None or source._num_workers < 2:
            return
        if source not in self._loaders:
            is_a_stream, line = (
                isinstance(source._dataset, IterableDataset),
                calling_line(sys._getframe(), "__"),
            )
            self._loaders[source] = new = Loader(source._num_workers, is_a_stream, line)
            self._conduct.loaders = [*self._conduct.loaders, new][-_MOST_LOADERS:]
        loader = self._loaders[source]
        if loader is None or len(loader.batches) != source._num_yielded:  # it has begun another epoch
            self._loaders[source] = None
        elif len(loader.batches) < _BATCHES_OF_A_WORKER * loader.workers:
            loader.batches.append(Loaded(worker, hashes_of_rows(batch), self._conduct.passes))
