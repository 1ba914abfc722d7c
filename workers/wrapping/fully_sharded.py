"""torch's FSDP2."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, distribute_tensor

from ...errors import CannotRun
from ..precision.islands import islands_of
from ..precision.under_fsdp import widen_units_inside
from ..runtime.storage import moved_to_host
from ..runtime.tensors import local, map_tensors, tensors_in
from ..tap.ops import seeing_calls
from ..tap.patches import Patches
from .placement import placement
from .units import ShardedInUnits

_VALIDATION = "torch.distributed.fsdp._fully_shard._fully_shard._validate_module"
_NOT_ELEMENTWISE = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")

# It warns of any output that is a view. Whether one was then changed in place, the equivalence check tells.
warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")


class FullySharded(ShardedInUnits):
    def spread(self) -> None:
        wrap, ranks = self.wrap, self.ranks
        self._shard_size = wrap.shard_size or ranks.size
        shape = {"replicate": ranks.size // self._shard_size} if self._shard_size < ranks.size else {}
        shape["shard"] = self._shard_size
        self._options: dict[str, Any] = {
            "mesh": init_device_mesh(ranks.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape)),
            "shard_placement_fn": partial(placement, ranks=self._shard_size),
        }
        if wrap.offload_params:
            self._options["offload_policy"] = CPUOffloadPolicy(pin_memory=ranks.device.type == "cuda")
        self._units: dict[str, Any] = {}
        self._used: set[str] = set()
        super().spread()
        if self.policy.fsdp_half and self.policy.mode.autocast:
            widen_units_inside(islands_of(self.model, self.policy.fp32_modules, self.policy.weights))
        for module in self.model.modules():
            # Seeing this mark, transformers runs the layers that LayerDrop drops, with other random masks.
            vars(module).pop("_is_fsdp_managed_module", None)
        for name, parameter in self.parameters.items():
            self._note_use(name, parameter)
            if not parameter.dim():
                self.repairs.note("scalar", name)
            if wrap.offload_params and parameter.requires_grad and parameter.dim():
                parameter.register_post_accumulate_grad_hook(lambda p: moved_to_host(p.grad))

    def shard(self, name: str, module: nn.Module, own: list[nn.Parameter]) -> Callable[..., Any]:
        if len({parameter.dtype for parameter in own if parameter.requires_grad and parameter.dim()}) > 1:
            raise CannotRun(
                f"FSDP trains one dtype in a unit, but {name or 'the root'} holds weights in fp32 and in 16 "
                "bits. Use a -mixed mode."
            )
        mine = set(own)
        source = module if name else self.model
        names = [key for key, parameter in source.named_parameters(name) if parameter in mine]
        # FSDP2 cannot shard a scalar, such as CLIP's temperature, so after_backward averages those.
        ignored = {p for p in module.parameters() if p not in mine or not p.dim()}

        def watch_gathered(*_: Any) -> None:
            for key in names:
                self._note_use(key, self.model.get_parameter(key), gathered=True)
            once.remove()

        # It runs after FSDP's hook, which is prepended later, and before an fp32 module widens the weights.
        once = module.register_forward_pre_hook(watch_gathered, prepend=True)
        with Patches({_VALIDATION: lambda _: lambda *_: None}):
            unit = self._units[name] = fully_shard(
                module,
                reshard_after_forward=self._reshards(name),
                ignored_params=ignored,
                mp_policy=self._mixed_precision(name, own),
                **self._options,
            )
        if hasattr(unit, "set_reduce_scatter_unused_params"):  # ranks may use different experts
            unit.set_reduce_scatter_unused_params(True, recurse=False)
        if name:
            self._allow_changed_inputs(name, module)
        return module._call_impl

    def _mixed_precision(self, name: str, own: list[nn.Parameter]) -> MixedPrecisionPolicy:
        """Without wrap.param_dtype, a precision mode means the same with and without sharding."""
        policy = self.policy
        reduce_dtype = getattr(torch, self.wrap.reduce_dtype) if self.wrap.reduce_dtype else None
        # Beside 16-bit weights, those that are held in another dtype are gathered as they are.
        narrows = policy.fsdp_half and (policy.mode.autocast or all(p.dtype is policy.compute for p in own))
        if not narrows:
            return MixedPrecisionPolicy(reduce_dtype=reduce_dtype, cast_forward_inputs=False)
        if name:  # the root's unit also holds the loss, so the policy casts the model's inputs
            self.narrow_units.append(name)
        return MixedPrecisionPolicy(
            policy.compute, reduce_dtype, cast_forward_inputs=policy.casts_unit_inputs
        )

    def _allow_changed_inputs(self, name: str, module: nn.Module) -> None:
        """FSDP2 hands a unit views that autograd forbids to change, as wav2vec2's encoder does its input."""
        calls: list[list[tuple[Tensor, int]]] = []

        def enter(_: nn.Module, args: Any, kwargs: Any) -> Any:
            tracked = dict.fromkeys(tensor for tensor in tensors_in((args, kwargs)) if tensor.grad_fn)
            aliases = {tensor: _Alias.apply(tensor) for tensor in tracked}
            calls.append([(alias, alias._version) for alias in aliases.values()])
            return map_tensors(lambda t: aliases.get(t, t), (args, kwargs)) if aliases else None

        def leave(*_: Any) -> None:
            changed = calls and any(alias._version != version for alias, version in calls.pop())
            if (
                changed and name in self.layout.blocks
            ):  # the user's loop need not make a unit of anything else
                self.repairs.note("changed input", name)

        module.register_forward_pre_hook(enter, with_kwargs=True)
        module.register_forward_hook(leave, always_call=True)

    def _reshards(self, name: str) -> bool:
        """Backward starts with the root's parameters, so they stay gathered."""
        return self.wrap.reshard_after_forward and bool(name)

    def _note_use(self, name: str, parameter: Tensor, gathered: bool = False) -> None:
        if parameter.requires_grad and gathered == bool(parameter.dim()):
            parameter.register_post_accumulate_grad_hook(lambda _: self._used.add(name))

    def gather_all(self) -> None:
        for unit in self._units.values():
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()

    def release_all(self) -> None:
        for name, unit in self._units.items():
            unit.set_reshard_after_forward(self._reshards(name), recurse=False)
            unit.reshard()

    def gathers(self, parameter: Tensor) -> bool:
        return bool(parameter.dim())

    def is_shard(self, tensor: Tensor) -> bool:
        return isinstance(tensor, DTensor)

    def read(self, shard: Any) -> Tensor:
        summed = [Partial()] * shard.device_mesh.ndim
        whole = shard.to(self.ranks.device).full_tensor(grad_placements=summed)
        names = [name for name, parameter in self.parameters.items() if parameter is shard]
        if names:
            self.repairs.note("read outside", names[0])
        if whole.requires_grad:
            whole.register_hook(lambda gradient: gradient / self.ranks.size)
            self._used.update(names)
        narrows = self.policy.fsdp_half and self.policy.mode.autocast and whole.is_floating_point()
        return whole.to(self.policy.compute) if narrows else whole

    def copies(self, name: str) -> int:
        return self.ranks.size // (self._shard_size if isinstance(self.parameters[name], DTensor) else 1)

    def after_backward(self) -> None:
        used = self.ranks.any_each([name in self._used for name in self.parameters])
        for (name, parameter), is_used in zip(self.parameters.items(), used, strict=True):
            if is_used and name not in self._used:
                self.repairs.note("unused in FSDP", name)
            if not is_used:  # given zeros, the optimizer would still decay it and apply its momentum
                parameter.grad = None
            elif not isinstance(parameter, DTensor):
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                dist.all_reduce(parameter.grad.div_(self.ranks.size))
        self._used.clear()

    @contextmanager
    def updating(self) -> Iterator[None]:
        try:
            with seeing_calls(_on_local_shards):
                yield
        except (RuntimeError, AssertionError) as error:
            if not re.search("DTensor|placement|sharding", str(error), re.IGNORECASE):
                raise
            raise CannotRun(
                f"The optimizer does not run on FSDP2's sharded tensors. {str(error).splitlines()[0][:200]}"
            ) from error

    def whole(self, name: str, tensor: Any) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        # By hand, as full_tensor() takes several times as long on a small model.
        dim = getattr(tensor.placements[-1], "dim", 0)
        shard, length = local(tensor).detach().to(self.ranks.device).movedim(dim, 0), tensor.size(dim)
        pieces = shard.new_zeros((self._shard_size, -(-length // self._shard_size), *shard.shape[1:]))
        mine = shard.new_zeros(pieces.shape[1:])
        mine[: len(shard)] = shard
        dist.all_gather(list(pieces), mine, group=tensor.device_mesh.get_group("shard"))
        return pieces.flatten(0, 1)[:length].movedim(0, dim).contiguous()

    def part(self, name: str, whole: Tensor) -> Tensor:
        like = self.parameters[name]
        if not isinstance(like, DTensor):
            return super().part(name, whole)
        return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).to(like.device)

    def resplit(self, name: str, stored: Tensor) -> Tensor:
        like = self.parameters[name]
        if not isinstance(like, DTensor) or like.placements[-1].is_shard(0):
            return stored
        if stored.shape[1:] != like.shape[1:]:
            return stored
        pieces = [stored] * self._shard_size
        dist.all_gather_object(pieces, stored, group=like.device_mesh.get_group("shard"))
        whole = torch.cat(pieces)
        return local(self.part(name, whole)).cpu() if whole.shape == like.shape else stored


class _Alias(torch.autograd.Function):
    """The same memory, as a tensor that autograd does not take for a view."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _on_local_shards(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an optimizer's elementwise list ops on the local shards.

    DTensor refuses a list that also holds a plain scalar parameter, and spends seconds on each list's layout.
    """
    name = getattr(func, "__name__", "")
    if not name.startswith(("_foreach_", "_fused_")) or name in _NOT_ELEMENTWISE:
        return func(*args, **kwargs)
    lists = [value for value in args if isinstance(value, list | tuple) and value]
    if not all(map(_laid_out_alike, zip(*lists, strict=False))):
        return func(*args, **kwargs)
    results = func(*map_tensors(local, args), **kwargs)
    if name.endswith("_"):
        return args[0]
    return [
        DTensor(result, like._spec, requires_grad=False) if isinstance(like, DTensor) else result
        for result, like in zip(results, args[0], strict=True)
    ]


def _laid_out_alike(values: tuple[Any, ...]) -> bool:
    layouts = {
        (value.shape, value.placements if isinstance(value, DTensor) else None)
        for value in values
        if isinstance(value, DTensor) or (isinstance(value, Tensor) and value.dim())
    }
    summands = any(p.is_partial() for _, placements in layouts for p in placements or ())
    return len(layouts) <= 1 and not summands
