"""fairscale's checkpoint_wrapper, OSS with ShardedDataParallel, and FullyShardedDataParallel."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from fairscale.nn import FullyShardedDataParallel, ShardedDataParallel, checkpoint_wrapper
from fairscale.optim import OSS
from torch import Tensor, nn
from torch.optim import Optimizer

from ..records import CannotRun
from ..tensors import map_tensors, tensors_in
from .fairscale_patches import patch_for_cpu
from .parallel import Unsharded, receive_weights, route_calls


class _Holder(nn.Module):
    """checkpoint_wrapper takes a module, and passes gradients only through a flat tuple of tensors."""

    def __init__(self, block: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.trained, self.call, self.output = list(block.parameters()), call, None

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return iter(self.trained)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        output = self.call(*tensors)
        self.output = map_tensors(lambda _: torch.empty(0), output)
        return tuple(tensors_in(output))


def checkpoint_call(block: nn.Module, call: Callable[..., Any], tensors: list[Tensor], offload: bool) -> Any:
    holder = checkpoint_wrapper(_Holder(block, call), offload_to_cpu=offload)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that no input needs a gradient, which fairscale handles
        results = iter(holder(*tensors))
    return map_tensors(lambda _: next(results), holder.output)


class _NoOptimizer(Optimizer):
    """OSS builds its rank's optimizer itself. Ours may hold master weights, so it runs beside this one."""

    def __init__(self, groups: Any) -> None:
        super().__init__(groups, {})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        pass


class OptimizerSharded(Unsharded):
    """Each rank updates its share of the parameters, and OSS then broadcasts them."""

    shares_buffers = True

    def spread(self) -> None:
        trained = [parameter for parameter in self.parameters.values() if parameter.requires_grad]
        by_dtype = [
            [p for p in trained if p.dtype is dtype] for dtype in dict.fromkeys(p.dtype for p in trained)
        ]
        self._shards = [
            OSS([{"params": group}], _NoOptimizer) for group in by_dtype
        ]  # a bucket has one dtype
        self._owner = {
            parameter: rank for shard in self._shards for parameter, rank in shard._param_to_rank.items()
        }
        logging.getLogger().setLevel(logging.ERROR)  # it warns of unused parameters at every step
        # With buckets, a parameter that LayerDrop left unused would get a zero gradient and so an update.
        self._ddp = ShardedDataParallel(
            self.model, self._shards, reduce_buffer_size=0, reduce_fp16=self.wrap.reduce_dtype == "float16"
        )
        route_calls(self.model, self._ddp)

    def updates(self, name: str) -> bool:
        return self._owner.get(self.parameters[name]) == self.ranks.rank

    def copies(self, name: str) -> int:
        return 1

    def accumulating(self) -> AbstractContextManager[Any]:
        return self._ddp.no_sync()

    def after_backward(self) -> None:
        # A parameter that only earlier micro-batches used has not been reduced yet.
        for parameter, reduce in zip(self._ddp._trainable_params, self._ddp._manual_reduce, strict=True):
            if parameter.grad is not None:
                self._ddp._bucket_flush_callback_set = True
                reduce()
        self._ddp._consume_work_handles()

    def after_update(self) -> None:
        for shard in self._shards:
            shard.step()

    def collect(self, name: str, tensor: Tensor | None) -> Tensor | None:
        box = [None if tensor is None else tensor.cpu()]
        if self.parameters[name] in self._owner:
            dist.broadcast_object_list(box, src=self._owner[self.parameters[name]])
        return box[0]


class FairscaleFullySharded(Unsharded):
    sharded = True

    def spread(self) -> None:
        if self.ranks.device.type == "cpu":
            patch_for_cpu()
        self._shapes = {name: parameter.shape for name, parameter in self.parameters.items()}
        done: set[Tensor] = set()
        # Inner units first, or the root's unit takes all their parameters.
        for name in self.layout.units:
            self.model.set_submodule(name, self._unit(self.model.get_submodule(name), done))
        route_calls(self.model, self._unit(self.model, done))

    def _unit(self, module: nn.Module, done: set[Tensor]) -> nn.Module:
        receive_weights(module, self.ranks, done)
        own = [parameter for parameter in module.parameters() if parameter not in done]
        done.update(own)
        dtypes = {parameter.dtype for parameter in own} or {torch.float32}
        if len(dtypes) > 1:
            raise CannotRun("fairscale's FSDP holds one dtype in a unit.")
        dtype = dtypes.pop()
        # Its constructor refuses bf16, though nothing after it does. Widening and narrowing again is exact.
        for parameter in own:
            parameter.data = parameter.data.to(torch.float32, copy=True)
        unit = FullyShardedDataParallel(
            module,
            process_group=dist.group.WORLD,
            process_group_reduce_scatter=dist.group.WORLD,
            reshard_after_forward=self.wrap.reshard_after_forward,
            flatten_parameters=False,  # keeps frozen parameters and parameter groups apart
            compute_device=self.ranks.device,
            bucket_cap_mb=min(25, sum(map(torch.numel, self.parameters.values())) * 4 / 2**20),
        )
        unit.compute_dtype = dtype
        unit._cast_buffers = lambda *args, **kwargs: None  # it would cast fp32 modules' buffers too
        for parameter in own:
            parameter.data = parameter.data.to(dtype)
        return unit

    def copies(self, name: str) -> int:
        return 1

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        pieces = [torch.empty_like(tensor) for _ in range(self.ranks.size)]
        dist.all_gather(pieces, tensor.detach().contiguous())
        shape = self._shapes[name]
        return torch.cat([piece.flatten() for piece in pieces])[: shape.numel()].view(shape)

    def part(self, name: str, whole: Tensor) -> Tensor:
        like = self.parameters[name]
        padded = nn.functional.pad(whole.flatten(), (0, like.numel() * self.ranks.size - whole.numel()))
        return padded.view(self.ranks.size, *like.shape)[self.ranks.rank].to(like.device, copy=True)
