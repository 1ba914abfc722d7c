"""fairscale's checkpoint_wrapper, OSS with ShardedDataParallel, and FullyShardedDataParallel."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from fairscale.nn import ShardedDataParallel, checkpoint_wrapper
from fairscale.optim import OSS
from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import CannotRun
from ..runtime.tensors import map_tensors, tensors_in
from . import fairscale_patches
from .parallel import ModelWithLoss, Unsharded
from .units import ShardedInUnits

T = TypeVar("T")
_END = "the end of backward"
_BUCKET_MEGABYTES = 25

warnings.filterwarnings("ignore", module=r"fairscale\.")  # of torch's deprecations, at every step
warnings.filterwarnings("ignore", "TypedStorage is deprecated")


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
    # That pass cached its 16-bit weights without a gradient, and a later module may share them.
    torch.clear_autocast_cache()
    return map_tensors(lambda _: next(results), holder.output)


def _require_same_order(parallel: Unsharded, place: str) -> None:
    if parallel.checks_order and (apart := parallel.ranks.apart(place)):
        raise CannotRun(
            f"fairscale needs all ranks to use the same parameters, but one reached {apart[0]} and another "
            f"{apart[1]}. torch's ddp and fsdp allow that."
        )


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
        # A bucket has one dtype.
        self._shards = [OSS([{"params": group}], _NoOptimizer) for group in by_dtype]
        self._owner = {
            parameter: rank for shard in self._shards for parameter, rank in shard._param_to_rank.items()
        }
        # With buckets, a parameter that LayerDrop left unused would get a zero gradient and so an update.
        self._ddp = ShardedDataParallel(
            ModelWithLoss(self.model),
            self._shards,
            broadcast_buffers=False,  # it would do so before the last micro-batch, not the first
            reduce_buffer_size=0,
            reduce_fp16=self.wrap.reduce_dtype == "float16",
        )
        self._ddp.refresh_trainable()
        self._buffers_shared = False
        for name, parameter in self.parameters.items():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(partial(self._reached, name))

    def _reached(self, name: str, parameter: Tensor) -> None:
        if not self._ddp._should_accumulate_grads:
            _require_same_order(self, name)

    def call(self, function: Callable[[], T]) -> T:
        if not self._buffers_shared:
            self._ddp.sync_buffers(blocking=True)
            self._buffers_shared = True
        return self._ddp(function)

    def updates(self, name: str) -> bool:
        return self._owner.get(self.parameters[name]) == self.ranks.rank

    def copies(self, name: str) -> int:
        return 1

    @contextmanager
    def passing(self, last: bool) -> Iterator[None]:
        with nullcontext() if last and not self.layout.nests_backward(self.wrap) else self._ddp.no_sync():
            yield

    def after_backward(self) -> None:
        """Reduces what the last backward did not, such as a block that only an earlier micro-batch ran."""
        _require_same_order(self, _END)
        ddp = self._ddp
        ddp._consume_work_handles()
        waiting = zip(ddp._trainable_params, ddp._grad_to_be_reduced, strict=True)
        pending = self.ranks.any_each([left and parameter.grad is not None for parameter, left in waiting])
        ddp._bucket_flush_callback_set = True
        for parameter, reduce, is_pending in zip(
            ddp._trainable_params, ddp._manual_reduce, pending, strict=True
        ):
            if is_pending:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                reduce()
        ddp._consume_work_handles()
        self._buffers_shared = False

    def after_update(self) -> None:
        for shard in self._shards:
            shard.step()

    def collect(self, name: str, tensor: Tensor | None) -> Tensor | None:
        box = [None if tensor is None else tensor.cpu()]
        if self.parameters[name] in self._owner:
            dist.broadcast_object_list(box, src=self._owner[self.parameters[name]])
        return box[0]


class _Unit(fairscale_patches.PatchedUnit):
    """Tells `reached` of each place in backward that leads to a collective."""

    reached: Callable[[Tensor | None], None]

    def _post_backward_hook(self, parameter: Tensor, *unused: Any) -> None:
        self.reached(parameter)
        super()._post_backward_hook(parameter, *unused)

    def _rebuild_full_params(self, force_full_precision: bool = False) -> Any:
        if self.params and torch._C._current_graph_task_id() != -1:
            self.reached(self.params[0])
        return super()._rebuild_full_params(force_full_precision)

    def _wait_for_post_backward(self) -> None:
        self.reached(None)
        super()._wait_for_post_backward()


class _Direct(nn.Module):
    """What a unit wraps in its module's place, so that the user's model keeps its own modules and names."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.forward = module, module._call_impl


class FairscaleFullySharded(ShardedInUnits):
    def spread(self) -> None:
        if self.ranks.device.type == "cpu":
            fairscale_patches.do_without_streams()
            fairscale_patches.do_without_nccl()
        self._names: dict[Tensor | None, str] = {
            parameter: name for name, parameter in self.parameters.items()
        }
        self._shapes = {name: parameter.shape for name, parameter in self.parameters.items()}
        self._megabytes = sum(map(torch.numel, self.parameters.values())) * 4 / 2**20
        self._units: dict[str, _Unit] = {}
        self._unit_of: dict[Tensor, str] = {}
        super().spread()

    def shard(self, name: str, module: nn.Module, own: list[nn.Parameter]) -> Callable[..., Any]:
        if len({parameter.dtype for parameter in own}) > 1 or not all(p.is_floating_point() for p in own):
            raise CannotRun("fairscale's FSDP holds one floating dtype in a unit.")
        if any(parameter.dtype is torch.bfloat16 for parameter in own):
            self.repairs.note("bf16 in fairscale")
        direct = _Direct(module)
        if not name:  # the root must find the other units among its modules
            direct.units = nn.ModuleList(self._units.values())
        left = self.shared if name else set()
        for parameter in left:  # a unit takes each parameter that lacks this mark
            vars(parameter)["_is_sharded"] = False
        unit = self._units[name] = _Unit(
            direct,
            own,
            process_group=dist.group.WORLD,
            process_group_reduce_scatter=dist.group.WORLD,
            reshard_after_forward=self.wrap.reshard_after_forward,
            flatten_parameters=False,  # keeps frozen parameters and parameter groups apart
            compute_device=self.ranks.device,
            bucket_cap_mb=min(_BUCKET_MEGABYTES, self._megabytes),
        )
        for parameter in left:
            del vars(parameter)["_is_sharded"]
        unit.reduced_last.update(self.shared if self.layout.checkpointed else ())
        unit.reached = lambda parameter: _require_same_order(self, self._names.get(parameter, _END))
        for block in set(self.layout.checkpointed) - set(self.layout.units):
            unit.reduced_last.update(self.model.get_submodule(block).parameters())
        self._unit_of |= dict.fromkeys(own, name)
        return unit

    def gather_all(self) -> None:
        for name, unit in self._units.items():
            unit._lazy_init()
            unit.reshard_after_forward = False
            unit._rebuild_full_params()
            if name not in self.running:
                unit._use_fp32_param_shard()

    def release_all(self) -> None:
        for name, unit in self._units.items():
            unit._lazy_init()
            unit.reshard_after_forward = self.wrap.reshard_after_forward and bool(name)
            unit._free_full_params()
            unit._use_fp32_param_shard()

    def is_shard(self, tensor: Tensor) -> bool:
        return bool(self._unit_of.get(tensor)) and self._unit_of[tensor] not in self.running

    def read(self, shard: Tensor) -> Tensor:
        raise CannotRun(
            f"{self._names[shard]} is read outside its block's call, where fairscale's FSDP holds only a "
            "part of it. Use wrap.policy=root or wrap.backend=torch."
        )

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
