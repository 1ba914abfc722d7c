"""Predicts a trial's memory and counts its work, by running its real step on tensors that have no storage."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...errors import CannotRun, InputError
from ...recipes.loader import Recipe
from ..diagnosis import exceptions
from ..emulation import emulate_cuda
from ..runtime import tensors
from ..runtime.ranks import Ranks
from ..schema import wrap_rules
from ..schema.messages import PlanRequest, Prediction
from ..schema.spec import SELECTIVE, Spec
from ..training import assembly
from ..wrapping.parallel import Replicated, Unsharded
from ..wrapping.placement import MOST_PADDING
from ..wrapping.skeleton import build_skeleton
from . import folding
from .largest_batch import most_units
from .planned_batches import PlannedBatch, planned_batches
from .traced_attention import tracing_attention
from .traced_step import TracedStep, Tracer
from .weightless import Weightless

# Labels and masks stay real, so a rank's batch is traced only up to these sizes, and extrapolated beyond.
_TRACED_ROWS = 4096
_TRACED_ELEMENTS = 2**24
_SPARSEST_CHECKPOINTS = 8
_DOUBT = 1.05  # a micro-batch that is estimated to be over the budget by less is traced, to be sure
EVEN_ROUTING = "Tokens are taken to be routed evenly over the experts, with none dropped."


@dataclass(frozen=True)
class _Found:
    spec: Spec
    prediction: Prediction
    least_bytes: int = 0

    @property
    def peak(self) -> float:
        return self.prediction.memory.peak_bytes if self.prediction.memory else math.inf


@dataclass
class _Source:
    """What set-ups of one model and data share."""

    recipe: Recipe
    batches: list[PlannedBatch]
    skeleton: nn.Module | None = None  # copied for each set-up
    folds: bool = True
    routes_evenly: bool = False
    fewest_rows: int = 1  # of a micro-batch that is chosen; BatchNorm, for one, needs two


class Planner:
    def __init__(self, request: PlanRequest, load: Callable[[Spec], Recipe]) -> None:
        self._request, self._budget, self._load = request, request.usable_bytes, load
        self._sources: dict[str, _Source] = {}

    def with_checkpointing(self, spec: Spec) -> Iterator[_Found]:
        """The set-up as it is and, where that is wanted and could help, with more and more recomputed."""
        plain = self.one(spec)
        yield plain
        if not self._request.chooses_checkpointing or plain.prediction.memory is None:
            return
        budget = self._budget or 0
        if self._budget and (plain.least_bytes > budget or (plain.peak <= budget and plain.spec == spec)):
            return
        rungs = [self.one(_checkpointed(spec, kind)) for kind in (SELECTIVE, 1)]
        yield from (rung for rung in rungs if rung.prediction.memory)
        whole = rungs[-1]
        if whole.peak <= budget < plain.peak:
            yield from self._sparsest(spec, plain, budget)

    def _sparsest(self, spec: Spec, plain: _Found, budget: int) -> Iterator[_Found]:
        """Checkpointing every n-th block, for the largest n that fits. It saves an n-th of what they keep."""
        assert plain.prediction.memory
        at_most = int(plain.prediction.memory.activation_bytes / (plain.peak - budget))
        for every in range(min(at_most, _SPARSEST_CHECKPOINTS), 1, -1):
            if (found := self.one(_checkpointed(spec, every))).peak <= budget:
                yield found
                return

    def one(self, spec: Spec) -> _Found:
        try:
            wrap_rules.require_known(spec)
            return self._by_any_means(spec)
        except InputError:
            raise
        except CannotRun as limit:
            return _Found(spec, Prediction(reason=str(limit)))
        except Exception as error:
            source = exceptions.raised_at(error).source
            why = exceptions.summary(error)
            if _needs_values(error):
                why = "it needs the values of its weights or activations"
            place = f" ({source})" if source else ""
            return _Found(
                spec, Prediction(reason=f"The model cannot be traced without running it{place}: {why}")
            )

    def _by_any_means(self, spec: Spec) -> _Found:
        """The quick way first. What a model turns out to need is kept for its other set-ups."""
        shared = self._source(spec)
        source = replace(shared)
        while True:
            try:
                found = self._traced(spec, source, source.folds and folding.can_fold(spec))
                vars(shared).update(vars(source))
                return found
            except CannotRun:
                raise
            except Exception as error:
                if _needs_values(error) and not source.routes_evenly:
                    source.routes_evenly = True
                elif _needs_values(error):
                    raise
                elif self._request.chooses_accumulation and source.fewest_rows == 1:
                    source.fewest_rows = 2
                elif source.folds and folding.can_fold(spec):
                    source.folds, source.fewest_rows = False, 1
                else:
                    raise

    def _source(self, spec: Spec) -> _Source:
        read_by_the_recipe = (spec.model, spec.data, spec.train, spec.train_extra, spec.seed, spec.world_size)
        key = repr((spec.recipe, spec.script_args, read_by_the_recipe))
        if key not in self._sources:
            with emulate_cuda(half_kernels=False), _fake_ranks(spec):
                recipe = self._load(spec)
                self._sources[key] = _Source(recipe, planned_batches(recipe, spec, self._load))
        return self._sources[key]

    def _traced(self, spec: Spec, source: _Source, folds: bool) -> _Found:
        unfused: list[str] = []
        with emulate_cuda(half_kernels=False), tracing_attention(unfused), _fake_ranks(spec):
            model, stands_for = _model(spec, source, folds)
            weightless = Weightless(model, source.routes_evenly)
            with weightless.running():
                found = self._fitted(spec, source, _tracer(spec, source, model, weightless, stands_for))
        assumptions = [EVEN_ROUTING] if weightless.routed else []
        if unfused:
            assumptions.append(f"CUDA fuses no attention of {unfused[0]}, so it keeps all the scores.")
        assumptions += _about_padding(model, spec)
        return replace(found, prediction=replace(found.prediction, assumptions=assumptions))

    def _fitted(self, spec: Spec, source: _Source, tracer: Tracer) -> _Found:
        """Traces the micro-batch that the spec has, or else the largest that fits."""
        size, parts, budget = spec.world_size, spec.train.accumulate, self._budget
        divisible = all(batch.rows and batch.rows % size == 0 for batch in source.batches)
        has_own_parts = source.recipe.parts(source.batches[0].batch, size) is not None  # as a script has
        chooses = bool(budget) and self._request.chooses_accumulation and divisible and not has_own_parts
        tried = []
        for batch in source.batches:
            pieces = parts
            if chooses:  # from the smallest, as most set-ups of a large model stop there
                pieces = batch.rows // size // _divisors(batch.rows // size, source.fewest_rows)[0]
            part, count = _first_part(source.recipe, batch, size, pieces)
            tried.append(
                (tracer.trace(part), batch, count, batch.rows // (size * pieces) if count == pieces else 0)
            )
        first, batch, micro_batches, rows = max(tried, key=lambda each: each[0].alone.peak_bytes)
        at = cache(lambda count: first if count == rows else tracer.trace(batch.with_rows(count)))
        trace, largest = first, None
        if budget and rows and chooses:
            own = _micro_batch(at, _divisors(batch.rows // size, source.fewest_rows), budget)
            trace, micro_batches = at(own), batch.rows // size // own
            spec = replace(spec, train=replace(spec.train, accumulate=micro_batches))
        elif budget and rows and self._request.finds_largest_batch:
            traceable = min(_TRACED_ROWS, _TRACED_ELEMENTS // tensors.elements(batch.with_rows(1)))

            def peak(count: int) -> int:
                return at(count).memory(parts).peak_bytes

            largest = size * parts * most_units(peak, {rows: peak(rows)}, budget, max(traceable, 4))
        workload = replace(trace.workload, micro_batches=micro_batches)
        prediction = Prediction(
            trace.memory(micro_batches), batch.rows or None, largest, "", trace.logit_bytes, workload
        )
        return _Found(spec, prediction, trace.least_bytes)


def _about_padding(model: nn.Module, spec: Spec) -> Iterator[str]:
    ranks = spec.wrap.shard_size or spec.world_size
    shards = {name: p for name, p in model.named_parameters() if tensors.is_sharded(p)}
    excess = {name: tensors.local(p).numel() * ranks - p.numel() for name, p in shards.items()}
    if sum(excess.values()) > MOST_PADDING * sum(p.numel() for p in shards.values()):
        name = max(excess, key=excess.__getitem__)
        yield (
            f"{ranks} ranks divide no dimension of {name}, {list(shards[name].shape)}, so FSDP pads it. "
            "Choose a world_size or wrap.shard_size that divides one."
        )


def _divisors(rows: int, fewest: int) -> list[int]:
    return [size for size in range(min(fewest, rows), rows + 1) if rows % size == 0]


def _micro_batch(at: Callable[[int], TracedStep], sizes: list[int], budget: int) -> int:
    """The largest of the sizes that fits, or else the smallest. The last is a rank's whole batch."""
    fewest, whole = sizes[0], sizes[-1]
    for size in reversed(sizes[1:]):
        if at(fewest).at_least(size / fewest) > _DOUBT * budget:
            continue
        if at(size).memory(whole // size).peak_bytes <= budget:
            return size
    return fewest


def _first_part(recipe: Recipe, batch: PlannedBatch, ranks: int, parts: int) -> tuple[Any, int]:
    """Rank 0's first micro-batch, and how many it has."""
    if (own := recipe.parts(batch.batch, ranks * parts)) is not None:
        return own[0], len(own) // ranks
    return batch.with_rows(batch.rows // (ranks * parts)) if batch.rows else batch.batch, parts


def _model(spec: Spec, source: _Source, folds: bool) -> tuple[nn.Module, dict[nn.Module, int]]:
    if not folds:
        return build_skeleton(source.recipe).train(), {}
    if source.skeleton is None:
        source.skeleton = build_skeleton(source.recipe).train()
    return folding.folded(source.skeleton, source.recipe.blocks(source.skeleton), spec)


def _tracer(
    spec: Spec, source: _Source, model: nn.Module, weightless: Weightless, stands_for: dict[nn.Module, int]
) -> Tracer:
    spec = replace(spec, train=replace(spec.train, compile=False, accumulate=1))
    parallelism = {"none": Unsharded, "ddp": Replicated}.get(spec.wrap.shard) or assembly.sharding(spec.wrap)
    ranks = Ranks(torch.device("cpu"), 0, spec.world_size)
    trainer = assembly.assemble(spec, source.recipe, model, ranks, parallelism)
    # The step is handed rank 0's rows alone, so that the other ranks' rows need not exist.
    trainer.ranks = Ranks(ranks.device)
    return Tracer(trainer, weightless, stands_for)


def _checkpointed(spec: Spec, checkpoint: int | str) -> Spec:
    return replace(spec, wrap=replace(spec.wrap, checkpoint=checkpoint))


def _needs_values(error: Exception) -> bool:
    return any(word in type(error).__name__ for word in ("DataDependent", "DynamicOutput"))


@contextmanager
def _fake_ranks(spec: Spec) -> Iterator[None]:
    if spec.wrap.shard == "none":
        yield
        return
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=spec.world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()
