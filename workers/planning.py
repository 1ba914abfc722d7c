"""Predicts a trial's peak memory by running its real step on tensors that have no storage."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..recipes.errors import InputError
from .diagnosis import exceptions
from .emulation import emulate_cuda
from .probes.peak import PeakMeter
from .ranks import Ranks
from .records import CannotRun, Memory, Prediction
from .spec import DEFAULT_STEPS, Job, Spec
from .tensors import map_tensors, tensors_in
from .training import assembly, batches
from .training.core import Trainer
from .wrapping.parallel import Replicated, Unsharded
from .wrapping.skeleton import build_skeleton, replace_parameters

aten = torch.ops.aten
_BATCHES_SEEN = 200
_REAL_ELEMENTS = 2**22  # a floating tensor made from nothing is fake above this size
_LARGEST_BATCH = 2**20


class _WeightlessMode(TorchDispatchMode):
    """What depends on a weight is fake. Labels, lengths, masks and LayerDrop's draws stay real."""

    def __init__(self, fake_mode: FakeTensorMode) -> None:
        super().__init__()
        self.fake_mode = fake_mode

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = list(tensors_in((args, kwargs)))
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        if not any(isinstance(tensor, FakeTensor) for tensor in given):
            size = args[0] if args and isinstance(args[0], list | tuple) and not given else ()
            floating = (kwargs.get("dtype") or torch.float32).is_floating_point
            if (
                floating
                and all(isinstance(n, int) for n in size)
                and torch.Size(size).numel() > _REAL_ELEMENTS
            ):
                with self.fake_mode:
                    return func(*args, **kwargs)
            return func(*args, **kwargs)
        if func.overloadpacket is aten._ctc_loss:  # no shape rule, as it depends on the lengths
            frames, rows = args[0].shape[:2]
            return args[0].new_empty(rows), args[0].new_empty(rows, frames, 2 * int(max(args[3])) + 1)
        if func.overloadpacket is aten._ctc_loss_backward:
            return torch.empty_like(args[1])
        if func is aten.index.Tensor:  # a real mask says how many values it picks
            indices = [part for index in args[1] for part in _positions(index)]
            return func(args[0], indices)
        if func is aten.masked_select.default and not isinstance(args[1], FakeTensor):
            return args[0].new_empty(int(args[1].expand_as(torch.empty(args[0].shape, device="meta")).sum()))
        if func._schema.is_mutable and not isinstance(args[0], FakeTensor) and isinstance(args[0], Tensor):
            return args[0]  # a real tensor cannot take fake values, and keeps its size either way
        return func(*args, **kwargs)


def _positions(index: Tensor | None) -> tuple[Tensor | None, ...]:
    real_mask = index is not None and index.dtype is torch.bool and not isinstance(index, FakeTensor)
    return index.nonzero(as_tuple=True) if real_mask and index is not None else (index,)


def predict(job: Job) -> Prediction:
    """`options["usable_bytes"]` also asks for the largest batch that fits in so many."""
    try:
        with emulate_cuda(half_kernels=False), _fake_ranks(job.spec):
            return _predict(job.spec, job.options.get("usable_bytes"))
    except InputError:
        raise
    except CannotRun as limit:
        return Prediction(reason=str(limit))
    except Exception as error:
        if job.options.get("debug"):
            raise
        source = exceptions.raised_at(error, {}, "").source
        needs_values = any(word in type(error).__name__ for word in ("DataDependent", "DynamicOutput"))
        why = (
            "it needs the values of its weights or activations" if needs_values else exceptions.summary(error)
        )
        return Prediction(
            reason=f"The model cannot be traced without running it{f' ({source})' * bool(source)}: {why}"
        )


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


def _predict(spec: Spec, usable_bytes: int | None) -> Prediction:
    recipe = assembly.load_recipe(spec)
    seen = min(spec.train.step_limit or DEFAULT_STEPS, _BATCHES_SEEN)
    batch = max(islice(batches.BatchStream(recipe, spec), seen), key=batches.elements)
    model = build_skeleton(recipe).train()
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
    with fake_mode:
        replace_parameters(model, lambda parameter: torch.empty(parameter.shape, dtype=parameter.dtype))
    parallelism = {"none": Unsharded, "ddp": Replicated}.get(spec.wrap.shard) or assembly.sharding(spec.wrap)
    with _WeightlessMode(fake_mode):
        trainer = assembly.assemble(
            spec, recipe, model, Ranks(torch.device("cpu"), 0, spec.world_size), parallelism
        )
        memory, size = _trace(trainer, batch), batches.rows(batch)
        if usable_bytes is None or not size:
            return Prediction(memory, size or None)
        return Prediction(memory, size, _largest_batch(trainer, batch, memory, usable_bytes))


def _trace(trainer: Trainer, batch: Any) -> Memory:
    meter = PeakMeter(trainer)
    meter.begin(batch)
    with meter.during("backward"):
        trainer.backward(batch, meter.forward)
        trainer.unscale()
    with meter.during("update"):
        trainer.update(0.0)
    meter.end(applied=True)
    trainer.zero_grad()
    return meter.memory


def _largest_batch(trainer: Trainer, batch: Any, memory: Memory, usable_bytes: int) -> int:
    """Repeats the rows of the longest batch. Every size that it reports was traced."""
    size, unit = batches.rows(batch), trainer.spec.world_size * trainer.spec.train.accumulate

    def peak(units: int) -> int:
        rows = torch.arange(units * unit) % size

        def resized(tensor: Tensor) -> Tensor:
            if not tensor.dim() or len(tensor) != size:
                return tensor
            large = tensor.is_floating_point() and tensor[0].numel() * len(rows) > _REAL_ELEMENTS
            return torch.empty((len(rows), *tensor.shape[1:]), dtype=tensor.dtype) if large else tensor[rows]

        return _trace(trainer, map_tensors(resized, batch)).peak_bytes

    peaks = {size // unit: memory.peak_bytes}
    fits, too_many = 0, _LARGEST_BATCH // unit + 1
    units = size // unit
    while True:
        fits, too_many = (units, too_many) if peaks[units] <= usable_bytes else (fits, units)
        if too_many - fits <= max(1, fits // 100):
            return fits * unit
        # Memory is close to linear in the batch, so a line through the last two points lands near.
        (one, first), (other, second) = (
            list(peaks.items())[-2:] if len(peaks) > 1 else ((0, 0), *peaks.items())
        )
        slope = (second - first) / (other - one)
        guess = other + (usable_bytes - second) / slope if slope > 0 else other * 16 if fits else 1
        units = max(
            fits + max(1, fits // 100), min(int(guess), too_many - 1, max(64 * fits, 1) if fits else too_many)
        )
        peaks[units] = peak(units)
