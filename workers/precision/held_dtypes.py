"""Weights held in another dtype than the precision mode's: frozen ones, and those that transformers keeps."""

import inspect
import re
from collections.abc import Iterator, Set
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..runtime.module_state import hookable
from ..runtime.tensors import HALF, map_tensors

Casts = list[tuple[dict[str, Any], str, torch.dtype]]  # a module's parameters, a name in them, and a dtype
_KEPT_FROM = {"_keep_in_fp32_modules": (torch.float16,), "_keep_in_fp32_modules_strict": HALF}


def kept_by_transformers(model: nn.Module, dtype: torch.dtype) -> set[Tensor]:
    """The weights and buffers that `from_pretrained` leaves in fp32 when it loads a model in `dtype`."""
    kept: set[Tensor] = set()
    for module in model.modules():
        lists = [inspect.getattr_static(module, key, None) for key in _KEPT_FROM if dtype in _KEPT_FROM[key]]
        if patterns := [glob.replace("*", ".*") for globs in lists if globs for glob in globs]:
            wanted = re.compile("|".join(patterns))  # anywhere in a name, as transformers searches
            kept.update(tensor for name, tensor in _named_tensors(module) if wanted.search(name))
    return kept


def _named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters()
    yield from module.named_buffers()


def cast_frozen(model: nn.Module, dtype: torch.dtype, wide: Set[Tensor]) -> set[Tensor]:
    """Casts the frozen weights but those in `wide` or kept by transformers. Returns the ones that it cast."""
    frozen: set[Tensor] = {p for p in model.parameters() if p.is_floating_point() and not p.requires_grad}
    frozen -= {*wide, *kept_by_transformers(model, dtype)}
    for parameter in frozen:
        parameter.data = parameter.data.to(dtype)
    return frozen


def cast_for_each_call(model: nn.Module, held: torch.dtype, computed: torch.dtype) -> list[RemovableHandle]:
    """Without autocast, nothing else brings weights held in one dtype to inputs of another."""
    handles = []
    for _, module in hookable(model.named_modules()):
        if any(
            parameter.dtype is held for member in _read_by(module) for parameter in member.parameters(False)
        ):
            cast = _CastWeights(held, computed)
            handles.append(module.register_forward_pre_hook(cast.enter, with_kwargs=True))
            handles.append(module.register_forward_hook(cast.leave, always_call=True))
    return handles


def _read_by(module: nn.Module) -> list[nn.Module]:
    """The modules whose weights a call reads. MultiheadAttention never calls its output layer."""
    return list(module.modules()) if isinstance(module, nn.MultiheadAttention) else [module]


class _CastWeights:
    def __init__(self, held: torch.dtype, computed: torch.dtype) -> None:
        self.held, self.computed = held, computed
        self.open: list[ExitStack] = []

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self.open.append(ExitStack())
        casts = [
            (table, name, self.computed)
            for table, name, p in _weights(_read_by(module))
            if p.dtype is self.held
        ]
        self.open[-1].enter_context(_cast_while(casts))
        # A caller may have cast its input to the dtype that it saw the weights in.
        return map_tensors(lambda t: t.to(self.computed) if t.dtype is self.held else t, (args, kwargs))

    def leave(self, *_: Any) -> None:
        if self.open:
            self.open.pop().close()


def _weights(modules: Any) -> list[tuple[dict[str, Any], str, Tensor]]:
    tables = [module._parameters for module in modules]
    return [(table, name, weight) for table in tables for name, weight in table.items() if weight is not None]


@contextmanager
def _cast_while(casts: Casts) -> Iterator[None]:
    originals = [(table, name, table[name]) for table, name, _ in casts]
    for table, name, dtype in casts:
        table[name] = table[name].to(dtype)
    try:
        yield
    finally:
        for table, name, weight in originals:
            table[name] = weight
