"""Copies a live model into a plain one: on the CPU, with no wrapper, sharding or compiled code."""

import copy
from collections import OrderedDict
from collections.abc import Collection
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.tensors import tensors_in, widen
from .models import members, unwrapped

_SHARED = ("_trainer", "_fabric")  # Lightning's, which lead to everything else
_OF_WRAPPERS = (
    "_compiled_call_impl",
    "_original_forward",
    "_is_fsdp_managed_module",
    "_fsdp_use_orig_params",
)
_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_OTHER_HOOKS = (
    "_backward_hooks",
    "_backward_pre_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
)


def plain_copy(model: nn.Module, with_weights: bool, without_hooks: Collection[int] = ()) -> nn.Module:
    """Unless `with_weights`, parameters have only their shapes, and take no memory until a replay fills them.

    `without_hooks` are the ids of hook handles.
    """
    modules = list(members(model))
    memo: dict[int, Any] = {id(module): object.__new__(_plain_class(module)) for module in modules}
    for module in modules:
        for child in filter(lambda child: child is not None, module._modules.values()):
            memo[id(child)] = memo[id(unwrapped(child))]  # type: ignore[arg-type]
        for tensor in tensors_in(list(vars(module).values())):
            if id(tensor) not in memo:
                memo[id(tensor)] = _copied(tensor, with_weights)
    parts = set(memo)
    for module in modules:
        attributes = _own_attributes(module, without_hooks)
        for item in (item for _, value in attributes for item in _items(value)):
            if isinstance(function := item.func if isinstance(item, partial) else item, FunctionType):
                _rebind(function, parts, memo)
        vars(memo[id(module)]).update(
            {key: value if key in _SHARED else _copied_if_possible(value, memo) for key, value in attributes}
        )
    return memo[id(modules[0])]


def _plain_class(module: nn.Module) -> type:
    """FSDP2 gives a module a new class, derived from its own mixin and the old class."""
    kind = type(module)
    return kind.__bases__[-1] if any(base.__name__ == "FSDPModule" for base in kind.__bases__) else kind


def _copied(tensor: Tensor, with_weights: bool) -> Tensor:
    if not isinstance(tensor, nn.Parameter):
        values = tensor.detach().to("cpu", copy=True)
        return widen(values) if with_weights else values
    if with_weights:
        values = tensor.detach().to("cpu", copy=True)
    else:
        values = torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
    return nn.Parameter(widen(values) if with_weights else values, tensor.requires_grad)


def _own_attributes(module: nn.Module, without_hooks: Collection[int]) -> list[tuple[str, Any]]:
    attributes = {
        key: value
        for key, value in vars(module).items()
        if key not in _OF_WRAPPERS and not key.startswith("__composable")
    }
    if "_trainer" in attributes:  # what Lightning logs may decide what it saves, and when it stops
        attributes["log"] = attributes["log_dict"] = _log_nothing
    if "_original_forward" in vars(module):  # accelerate's autocast, which a tape brings back
        attributes.pop("forward", None)
    while hasattr(attributes.get("forward"), "_torchdynamo_orig_callable"):
        attributes["forward"] = attributes["forward"]._torchdynamo_orig_callable
    for table in _FORWARD_HOOKS:
        attributes[table] = OrderedDict(
            (key, hook)
            for key, hook in attributes[table].items()
            if key not in without_hooks and not _is_a_wrappers(hook)
        )
    return list((attributes | {table: OrderedDict() for table in _OTHER_HOOKS}).items())


def _log_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _is_a_wrappers(hook: Any) -> bool:
    home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return home.startswith(("torch.distributed", "deepspeed."))


def _items(value: Any) -> list[Any]:
    """The value itself, or else the members of a plain container."""
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]


def _rebind(function: FunctionType, parts: set[int], memo: dict[int, Any]) -> None:
    """deepcopy leaves a function as it is, though it may hold `parts` of the model, as a lambda does."""

    def holds_a_part(value: Any) -> bool:
        owners = (item.__self__ if isinstance(item, MethodType) else item for item in _items(value))
        return any(id(owner) in parts for owner in owners)

    def moved(value: Any) -> Any:
        return _copied_if_possible(value, memo) if holds_a_part(value) else value

    cells, defaults = function.__closure__ or (), function.__defaults__ or ()
    contents = [cell.cell_contents if cell != CellType() else None for cell in cells]
    if id(function) in memo or not any(map(holds_a_part, (*contents, *defaults))):
        return
    closure = tuple(
        CellType(moved(value)) if holds_a_part(value) else cell
        for cell, value in zip(cells, contents, strict=True)
    )
    rebound = FunctionType(
        function.__code__, function.__globals__, function.__name__, tuple(map(moved, defaults)), closure
    )
    rebound.__kwdefaults__ = function.__kwdefaults__
    vars(rebound).update(vars(function))
    memo[id(function)] = rebound


def _copied_if_possible(value: Any, memo: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # such as an open file or a process group
        return value
