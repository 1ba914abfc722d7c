"""Casts a model for a precision mode, keeping chosen modules in fp32.

All of it is hooks, so module names, `state_dict` keys and tied weights stay as they are.
"""

import inspect
from collections.abc import Iterable, Sequence, Set
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...errors import InputError, suggestion
from ..runtime.tensors import HALF, floats_in, map_tensors, tensors_in, widen

Inputs = tuple[tuple[Any, ...], dict[str, Any]]

# torch.compile cannot follow an autocast that one hook opens and another closes. This imports it only on use.
_uncompiled = torch._disable_dynamo


def select(model: nn.Module, globs: Iterable[str], key: str = "fp32_modules") -> dict[str, nn.Module]:
    """The outermost modules that match. A container is never called, so its members stand for it."""
    if not globs:
        return {}
    modules = dict(model.named_modules(remove_duplicate=False))
    chosen: set[str] = set()
    for glob in globs:
        matches = [name for name in modules if name == glob or (name and fnmatchcase(name, glob))]
        if not matches:
            hint = suggestion(glob, list(modules)[1:]) if len(modules) > 1 else ""
            raise InputError(f'{key}: "{glob}" matches no module. {hint[:300]}')
        chosen.update(matches)
    found: dict[str, nn.Module] = {}
    for name, module in modules.items():
        if is_container(module) or module in found.values() or any(contains(outer, name) for outer in found):
            continue
        if any(contains(outer, name) for outer in chosen):
            found[name] = module
    return found


def select_buffers(model: nn.Module, globs: Iterable[str]) -> set[Tensor]:
    """The buffers and frozen weights that match."""
    if not globs:
        return set()
    frozen = {name: p for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad}
    tensors = dict(model.named_buffers(remove_duplicate=False)) | frozen
    found: set[Tensor] = set()
    for glob in globs:
        matches = [tensor for name, tensor in tensors.items() if name == glob or fnmatchcase(name, glob)]
        if not matches:
            hint = suggestion(glob, tensors) if tensors else "The model has none."
            raise InputError(f'fp32_buffers: "{glob}" matches no buffer or frozen weight. {hint[:300]}')
        found.update(matches)
    return found


def contains(outer: str, inner: str) -> bool:
    return outer in ("", inner) or inner.startswith(f"{outer}.")


def is_container(module: nn.Module) -> bool:
    return inspect.getattr_static(type(module), "forward") is nn.Module.forward


def islands_of(model: nn.Module, globs: Iterable[str], weights: torch.dtype) -> list[nn.Module]:
    """The modules that run in fp32. With 16-bit weights, one tied to an fp32 weight must join them."""
    islands = list(select(model, globs).values())
    if weights in HALF and islands:
        inside = {module for island in islands for module in island.modules()}
        wide = {parameter for island in islands for parameter in island.parameters()}
        islands += [
            module
            for module in model.modules()
            if module not in inside and any(p in wide for p in module.parameters(recurse=False))
        ]
    return islands


def cast_weights(
    model: nn.Module, weights: torch.dtype, islands: Sequence[nn.Module], kept: Set[Tensor] = frozenset()
) -> None:
    """Like `model.to(weights)`, buffers included, except inside the islands and for the tensors kept."""
    if weights not in HALF:
        return
    inside = {module for island in islands for module in island.modules()}
    for module in model.modules():
        if module in inside:
            continue
        for parameter in module.parameters(recurse=False):
            if parameter.is_floating_point() and parameter not in kept:
                parameter.data = parameter.data.to(weights)
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.is_floating_point() and buffer not in kept:
                module._buffers[name] = buffer.to(weights)
        # cuDNN's recurrent layers keep their own list of weights, and only _apply renews it.
        if isinstance(module, nn.RNNBase):
            module._apply(lambda tensor: tensor)


def add_boundaries(
    model: nn.Module, islands: Sequence[nn.Module], weights: torch.dtype
) -> list[RemovableHandle]:
    handles = []
    boundaries = {island: _Island(weights) for island in islands}
    if islands and weights is torch.float16:
        inside = {module for island in islands for module in island.modules()}
        for module in model.modules():
            is_leaf = module._parameters and not module._modules
            is_wide = {parameter.dtype for parameter in module.parameters(recurse=False)} == {torch.float32}
            if module not in inside and is_leaf and not is_wide:
                boundaries[module] = _Downstream(weights)
    for module, boundary in boundaries.items():
        handles.append(module.register_forward_pre_hook(boundary.enter, with_kwargs=True))
        handles.append(module.register_forward_hook(boundary.leave, always_call=True))
    return handles


def _fits(tensor: Tensor, dtype: torch.dtype) -> bool:
    if dtype is torch.bfloat16 or not floats_in(tensor) or hasattr(tensor, "fake_mode"):
        return True
    # Half the range: the next residual addition must not be the one that overflows.
    largest = tensor.detach().nan_to_num(0.0, 0.0, 0.0).abs().amax()
    return bool(largest <= torch.finfo(dtype).max / 2)


def _is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def _narrow(value: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda t: t.to(dtype) if t.dtype is torch.float32 and _fits(t, dtype) else t, value)


class _Island:
    """Runs a module in fp32 and outside autocast. Its output stays fp32 for as long as it must."""

    def __init__(self, weights: torch.dtype) -> None:
        self.weights = weights
        self.open: list[tuple[torch.autocast, list[tuple[dict[str, Any], str, Tensor]]] | None] = []

    @_uncompiled
    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Inputs:
        autocast = torch.autocast(_device_of(module, (args, kwargs)), enabled=False)
        autocast.__enter__()
        # Weights that are already 16-bit are widened for this call alone.
        narrow: list[tuple[dict[str, Any], str, Tensor]] = [
            (table, name, tensor)
            for member in module.modules()
            for table in (member._parameters, member._buffers)
            for name, tensor in table.items()
            if tensor is not None and tensor.dtype in HALF and not _is_shard(tensor)
        ]
        for table, name, tensor in narrow:
            table[name] = tensor.float()
        self.open.append((autocast, narrow))
        return widen((args, kwargs))

    @_uncompiled
    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        opened = self.open.pop() if self.open else None
        if opened is None:
            return None
        autocast, narrow = opened
        for table, name, tensor in narrow:
            if not isinstance(tensor, nn.Parameter):
                tensor.copy_(table[name].detach())
            if not _is_shard(table[name]):  # or FSDP has just put its shard back
                table[name] = tensor
        autocast.__exit__(None, None, None)
        return _narrow(output, self.weights) if self.weights in HALF else None


class _Downstream(_Island):
    """An fp16 layer that may be handed an island's fp32 output: it joins in only if that cannot fit."""

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Inputs:
        narrowed = _narrow((args, kwargs), self.weights)
        if any(tensor.dtype is torch.float32 for tensor in tensors_in(narrowed)):
            return super().enter(module, args, kwargs)
        self.open.append(None)
        return narrowed


class LossBoundary:
    """Keeps autocast inside the model, and widens what comes out, so that the loss is computed in fp32."""

    def __init__(self, autocast: torch.dtype | None) -> None:
        self.dtype = autocast
        self.open: list[torch.autocast] = []

    @_uncompiled
    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.open.append(
            torch.autocast(_device_of(module, (args, kwargs)), self.dtype, self.dtype is not None)
        )
        self.open[-1].__enter__()

    @_uncompiled
    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self.open:
            self.open.pop().__exit__(None, None, None)
        return widen(output)


def _device_of(module: nn.Module, inputs: Any) -> str:
    held = next(tensors_in(inputs), next(module.parameters(), None))
    if held is not None:
        return held.device.type
    return "cuda" if torch.cuda.is_initialized() else "cpu"
