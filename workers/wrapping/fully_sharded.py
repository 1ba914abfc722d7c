"""torch's FSDP2."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from ..probes.memory import moved_to_host
from .parallel import Unsharded, receive_weights


class FullySharded(Unsharded):
    sharded = True

    def spread(self) -> None:
        wrap, ranks = self.wrap, self.ranks
        self._shard_size = wrap.shard_size or ranks.size
        shape = {"replicate": ranks.size // self._shard_size} if self._shard_size < ranks.size else {}
        shape["shard"] = self._shard_size
        reduce_dtype = getattr(torch, wrap.reduce_dtype) if wrap.reduce_dtype else None
        options: dict[str, Any] = {
            "mesh": init_device_mesh(ranks.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape)),
            # No param_dtype: a precision mode must mean the same with and without sharding.
            "mp_policy": MixedPrecisionPolicy(reduce_dtype=reduce_dtype, cast_forward_inputs=False),
            # FSDP2 cannot shard a scalar, such as CLIP's temperature, so after_backward averages those.
            "ignored_params": {parameter for parameter in self.model.parameters() if not parameter.dim()},
        }
        if wrap.offload_params:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=ranks.device.type == "cuda")
        done: set[Tensor] = set()
        # Inner units first, or the root's unit takes all their parameters.
        for name in [*self.layout.units, ""]:
            unit = self.model.get_submodule(name)
            receive_weights(unit, ranks, done)
            # Backward starts with the root's parameters, so they stay gathered.
            fully_shard(unit, reshard_after_forward=wrap.reshard_after_forward and bool(name), **options)
            done.update(unit.parameters())
        self.parameters = dict(self.model.named_parameters())
        if wrap.offload_params:
            for parameter in self.parameters.values():
                if parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(lambda p: moved_to_host(p.grad))

    def copies(self, name: str) -> int:
        return self.ranks.size // (self._shard_size if isinstance(self.parameters[name], DTensor) else 1)

    def after_backward(self) -> None:
        for parameter in self.parameters.values():
            if not isinstance(parameter, DTensor) and parameter.grad is not None:
                dist.all_reduce(parameter.grad.div_(self.ranks.size))

    def after_validation(self) -> None:
        # A forward pass with no backward leaves weights gathered, and the next update would miss them.
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.to(self.ranks.device).full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]

    def part(self, name: str, whole: Tensor) -> Tensor:
        like = self.parameters[name]
        if not isinstance(like, DTensor):
            return super().part(name, whole)
        return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).to(like.device)
