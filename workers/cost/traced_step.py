"""Takes a trainer's step on tensors that have no storage, and reads memory and work off the timeline."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.subject import StepHooks
from ..runtime.tensors import size_in_bytes, tensors_in
from ..schema.records import Memory
from ..schema.workload import Collective, Phase, Workload
from ..schema.wrap_rules import reduced_in
from ..training.core import Trainer
from .timeline import Life, Marks, Timeline, levels
from .weightless import Weightless


@dataclass(frozen=True)
class TracedStep:
    """Of a step whose micro-batches are all like the traced one."""

    alone: Memory  # with one micro-batch
    accumulating: Memory  # with several, so that the gradients of earlier ones are there throughout
    least_bytes: int  # the update's peak, which neither a smaller batch nor checkpointing lowers
    logit_bytes: int
    workload: Workload
    held: list[tuple[float, float]]  # at each moment: all bytes, and those that surely grow with the rows

    def at_least(self, times: float) -> float:
        """The least that the peak could be with so many times the rows."""
        return max(total + growing * (times - 1) for total, growing in self.held)

    def memory(self, micro_batches: int) -> Memory:
        return self.alone if micro_batches == 1 else self.accumulating


class Tracer(StepHooks):
    def __init__(self, trainer: Trainer, weightless: Weightless, stands_for: dict[nn.Module, int]) -> None:
        self._trainer, self._weightless, self._stands_for = trainer, weightless, stands_for
        self._blocks = [
            block
            for block in trainer.blocks
            if block in trainer.names and not isinstance(block, torch.jit.ScriptModule)
            if type(block).__call__ is nn.Module.__call__
        ]
        self._marks = Marks(self._blocks, trainer.names)
        self._prefixes = {f"{trainer.names[block]}.": count for block, count in stands_for.items()}
        traced = size_in_bytes(list(trainer.updated.values()))
        self._ratio = self._whole_bytes(trainer.updated) / traced if traced else 1.0

    def trace(self, batch: Any) -> TracedStep:
        """Of a step in which LayerDrop drops nothing, whichever way it reads its draw."""
        traces = []
        for draw in (0.999, 0.001):
            self._weightless.draw = draw
            self._marks.blocks_run.clear()
            self._timeline: Timeline = Timeline(
                self._marks, self._stands_for, lambda: self._trainer.phase, self._ratio
            )
            self._forward_ends: list[tuple[int, int]] = []
            self._trainer.step(batch, self)
            traces.append(self._read)
            if len(self._marks.blocks_run) == len(self._blocks) or not self._weightless.drew:
                break
        return max(traces, key=lambda trace: trace.alone.peak_bytes)

    @contextmanager
    def computing(self) -> Iterator[None]:
        with self._timeline.counting():
            yield
        self._weightless.updating = True

    @contextmanager
    def forward(self) -> Iterator[None]:
        self._timeline.begun = True
        start = self._timeline.tick()
        yield
        self._forward_ends.append((start, self._timeline.tick()))

    @contextmanager
    def updating(self) -> Iterator[None]:
        self._update_start = self._timeline.tick()
        with self._timeline.counting():
            yield

    def after_step(self) -> None:
        self._weightless.updating = False
        self._read = self._reading()
        self._timeline.stop()

    def _whole_bytes(self, tensors: dict[str, Any]) -> int:
        """In the whole model, of tensors by the name of their parameter."""
        return sum(
            size_in_bytes(value)
            * next((n for start, n in self._prefixes.items() if name.startswith(start)), 1)
            for name, value in tensors.items()
        )

    def _optimizer_tensors(self) -> dict[str, list[Tensor]]:
        trainer, found = self._trainer, {}
        for name, target in trainer.updated.items():
            states = [optimizer.state.get(target) for optimizer in trainer.optimizers]
            found[name] = [tensor for tensor in tensors_in(states) if tensor.dim()]
            if target is not trainer.parallel.parameters[name]:
                found[name].append(target)
        return found

    def _reading(self) -> TracedStep:
        trainer, timeline = self._trainer, self._timeline
        parameters, state = trainer.parallel.parameters, self._optimizer_tensors()
        gradients = {name: p.grad for name, p in parameters.items()}
        of_masters = {name: t.grad for name, t in trainer.updated.items() if t is not parameters[name]}
        buckets = round(trainer.parallel.bucket_bytes() * self._ratio)
        weights, of_optimizer = self._whole_bytes(parameters), self._whole_bytes(state)
        of_gradients = self._whole_bytes(gradients) + self._whole_bytes(of_masters) + buckets
        end = timeline.clock
        if trainer.spec.wrap.offload_params:  # these, and the update, are on the host
            weights, of_gradients, of_optimizer, end = 0, 0, 0, self._update_start
        resident = weights + of_optimizer + buckets + self._whole_bytes(dict(trainer.model.named_buffers()))

        # The first update makes the optimizer's state, which every later step carries from its start.
        lasting = {id(timeline.life_of(tensor)) for tensor in tensors_in(state)}
        lives = [life for life in timeline.lives if id(life) not in lasting]
        held = self._held(lives)
        activations = round(max(held[stop] - held[start] for start, stop in self._forward_ends))
        alone = Memory(resident + round(max(held[:end])), weights, of_gradients, of_optimizer, activations)

        # Each new gradient is added to one that was there all along, and freed at once.
        summed = {id(timeline.life_of(tensor)) for tensor in tensors_in(gradients)}
        earlier = sum(size for life in lives if id(life) in summed for *_, size in timeline.spans(life))
        passing = [replace(life, died=life.born + 1) if id(life) in summed else life for life in lives]
        peak = resident + round(earlier + max(self._held(passing)[:end]))

        last_in_a_block = max(
            (i for i, v in enumerate(timeline.visits) if v.block and v.phase == "forward"), default=-1
        )
        logits = [life for life in lives if life.visit > last_in_a_block and self._is_like_logits(life)]
        of_weights = {tuple(sorted(parameter.shape)) for parameter in parameters.values()}
        growing = [life for life in lives if self._has_rows(life, of_weights) and id(life) not in summed]
        return TracedStep(
            alone,
            replace(alone, peak_bytes=peak),
            resident + round(max(held[self._update_start : end], default=0)),
            round(max(self._held(logits))),
            self._workload(self._whole_bytes(gradients)),
            [(resident + total, part) for total, part in zip(held[:end], self._held(growing), strict=False)],
        )

    def _has_rows(self, life: Life, of_weights: set[tuple[int, ...]]) -> bool:
        """Not a copy of a weight, a wrapper's flat buffer, or a square mask that all rows share."""
        shape = life.shape
        if len(shape) < 2 or self._timeline.visits[life.visit].phase == "optimizer":
            return False
        return shape[-1] != shape[-2] and tuple(sorted(shape)) not in of_weights

    def _held(self, lives: list[Life]) -> list[float]:
        """Of like blocks, the first to go back holds most activations, and the last most gradients."""
        timeline = self._timeline
        first, last = (
            levels([span for life in lives for span in timeline.spans(life, goes_back_first)], timeline.clock)
            for goes_back_first in (True, False)
        )
        return list(map(max, first, last))

    def _is_like_logits(self, life: Life) -> bool:
        shape, visit = self._timeline.tally.output_shape, self._timeline.visits[life.visit]
        if shape is None or not life.shape or visit.block is not None or visit.phase == "optimizer":
            return False
        return life.shape[-1] == shape[-1] and torch.Size(life.shape).numel() == shape[0] * shape[1]

    def _workload(self, gradient_bytes: int) -> Workload:
        spec, tally, parameters = self._trainer.spec, self._timeline.tally, self._trainer.parallel.parameters
        forward, backward, update = map(tally.phase, ("forward", "backward", "optimizer"))
        if not spec.wrap.offload_activations:
            forward.copied_bytes = 0.0
        backward.copied_bytes = forward.copied_bytes
        update.copied_bytes = 0.0
        if spec.wrap.offload_params:  # on a CPU these copies are no ops
            shard = self._whole_bytes(parameters)
            forward.copied_bytes += shard
            backward.copied_bytes += gradient_bytes + (shard if spec.wrap.reshard_after_forward else 0)
            update = Phase(host_bytes=update.moved_bytes, launches=update.launches)
        last = []
        if spec.wrap.shard in ("ddp", "oss") and spec.world_size > 1:
            width = getattr(torch, reduced_in(spec)).itemsize
            trained = {name: p for name, p in parameters.items() if p.requires_grad}
            size = sum(self._whole_bytes({name: p}) * width / p.element_size() for name, p in trained.items())
            last = [Collective("all_reduce", size, spec.world_size)]
        return Workload(forward, backward, update, 1, gradient_bytes, last)
