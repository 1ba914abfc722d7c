"""Counts the work of traced ops: products with their sizes, bytes moved, launches and collectives."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..runtime.storage import operands
from ..runtime.tensors import dtype_name
from ..schema.workload import Collective, Phase, Product

_KINDS = {"mm": "linear", "addmm": "linear", "bmm": "batched", "baddbmm": "batched", "_grouped_mm": "experts"}
_FREE = {
    "_unsafe_view",
    "_local_scalar_dense",
    "lift_fresh",
    "resize_",
    "set_",
    "record_stream",
    "wait_tensor",
}
_LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}  # they read what they return
_OVERWRITING = {"copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_", "bernoulli_", "uniform_"}
_COLLECTIVES = {"allgather": "all_gather", "reducescatter": "reduce_scatter", "allreduce": "all_reduce"}


class Tally:
    def __init__(self) -> None:
        self._phases: dict[str, Phase] = defaultdict(Phase)
        self._repeated: dict[str, dict[Any, float]] = defaultdict(lambda: defaultdict(float))
        self.output_shape: tuple[int, int] | None = None  # of the last linear layer's result

    def count(
        self,
        func: Any,
        args: Any,
        kwargs: dict[str, Any],
        result: Any,
        phase: str,
        times: float,
        layer: Callable[[], str],
        off_device: bool,
    ) -> None:
        name, totals = func.overloadpacket.__name__, self._phases[phase]
        if name in _FREE or "empty" in name or func.namespace == "profiler":
            return
        if off_device:
            totals.copied_bytes += times * _bytes(result) if name == "clone" else 0
            return
        totals.launches += times
        if "c10d" in func.namespace:
            if collective := _collective(name, args, result):
                self._repeated[phase][collective] += times
        elif products := list(_products(name, args, result, layer)):
            for product in products:
                self._repeated[phase][product] += times
            if phase == "forward" and products[0].kind in ("linear", "quantised"):
                self.output_shape = tuple(result.shape)
        else:
            totals.moved_bytes += times * _moved(func, name, args, kwargs, result)

    def attention(self, phase: str, times: float, dtype: torch.dtype, flops: float, tensors: Any) -> None:
        totals = self._phases[phase]
        name = dtype_name(dtype)
        totals.attention_flops[name] = totals.attention_flops.get(name, 0.0) + times * flops
        totals.moved_bytes += times * _bytes(tensors)
        totals.launches += times

    def phase(self, name: str) -> Phase:
        found = [replace(item, count=count) for item, count in self._repeated[name].items()]
        return replace(
            self._phases[name],
            products=[item for item in found if isinstance(item, Product)],
            collectives=[item for item in found if isinstance(item, Collective)],
        )


def _bytes(value: Any) -> int:
    """A broadcast dimension is read once."""
    total = 0
    for tensor in operands(value):
        if tensor.layout is torch.strided:
            sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
            total += math.prod(sizes) * tensor.element_size()
    return total


def _moved(func: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    if name in _LOOKUPS:
        return 2 * _bytes(result)
    if name.endswith("_like") or name.startswith("new_") or name == "nll_loss_backward":
        return _bytes(result)
    given = _bytes((*args, *kwargs.values()))
    if not func._schema.is_mutable:
        return given + _bytes(result)
    if name in _OVERWRITING or not name.endswith("_"):  # its target is written and not read
        return given
    if name.startswith("_fused_"):  # all but the gradients are written back
        return 2 * given - _bytes(args[1])
    return given + _bytes(args[0])


def _products(name: str, args: Any, result: Any, layer: Callable[[], str]) -> Iterator[Product]:
    if name in ("convolution", "convolution_backward"):
        forward = name == "convolution"
        given, weight = args[:2] if forward else args[1:3]
        transposed, groups = (args[6], args[8]) if forward else (args[7], args[9])
        output = result if forward else args[0]
        windows: Tensor = given if transposed else output
        rows, inner = windows.numel() // windows.shape[1], weight.numel() // len(weight)
        product = Product(
            layer(), "convolution", dtype_name(weight.dtype), rows, inner, len(weight) // groups, groups
        )
        yield from [product] * (1 if forward else sum(args[10][:2]))
    elif name == "quantised_product":
        left, right, _, _, module = args[:5]
        yield Product(module, "quantised", dtype_name(left.dtype), len(left), left.shape[1], len(right))
    elif name in _KINDS:
        left, right = args[1:3] if "add" in name else args[:2]
        groups = len(result) if result.dim() == 3 else max(math.prod(t.shape[:-2]) for t in (left, right))
        sizes = [left.shape[-2], left.shape[-1], right.shape[-1]]
        if name == "_grouped_mm" and min(left.dim(), right.dim()) == 2:  # the groups share one dimension
            sizes[{(2, 3): 0, (2, 2): 1, (3, 2): 2}[left.dim(), right.dim()]] /= groups
        rows, inner, columns = sizes
        yield Product(layer(), _KINDS[name], dtype_name(left.dtype), rows, inner, columns, groups)


def _collective(name: str, args: Any, result: Any) -> Collective | None:
    kind = next((kind for key, kind in _COLLECTIVES.items() if key in name.replace("_", "")), None)
    if kind is None or not any(tensor.is_floating_point() for tensor in operands(args)):  # as a check's is
        return None
    boxed = [value for value in args if isinstance(value, torch.ScriptObject)]
    members = range(dist.get_world_size())
    ranks = dist.get_process_group_ranks(dist.ProcessGroup.unbox(boxed[0])) if boxed else list(members)
    if len(ranks) == 1:
        return None
    return Collective(kind, max(map(_bytes, (*args, result))), len(ranks), ranks[1] - ranks[0])
