"""Makes linear layers multiply in 8 or 4 bits. Their class, parameters and `state_dict` stay as they are."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...tap.ops import seeing_calls
from . import products
from .choice import choose, sizes_of

_MARK = "_quantised_layers"
_MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)


@dataclass(frozen=True)
class QuantisedLayers:
    """What was done to a model. As a context manager it undoes that at its end, as a hook's handle does."""

    model: nn.Module
    taken: dict[str, nn.Module]
    left_out: dict[str, str]

    def remove(self) -> None:
        for layer in self.taken.values():
            forward = vars(layer).get("forward")
            if isinstance(forward, _Forward):
                del layer.forward
                if forward.replaced:
                    layer.forward = forward.replaced
        vars(self.model).pop(_MARK, None)

    def __enter__(self) -> "QuantisedLayers":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def quantise(
    model: nn.Module, mode: str, bf16_modules: Iterable[str] = (), fp32_modules: Iterable[str] = ()
) -> QuantisedLayers:
    layers = QuantisedLayers(model, *choose(model, mode, bf16_modules, fp32_modules))
    if earlier := quantised_in(model):
        earlier.remove()
    for name, layer in layers.taken.items():
        layer.forward = _Forward(layer, name, mode)
    vars(model)[_MARK] = layers
    return layers


def quantised_in(model: nn.Module) -> QuantisedLayers | None:
    return vars(model).get(_MARK)


class _Forward:
    """Stands for one layer's `forward`. A subclass's own still runs, with its product swapped."""

    def __init__(self, layer: nn.Module, name: str, mode: str) -> None:
        self.layer, self.name, self.mode = layer, name, mode
        self.replaced: Callable[..., Any] | None = vars(layer).get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer: Any = self.layer
        if type(layer).forward is nn.Linear.forward and not self.replaced and len(args) == 1:
            return self.linear(args[0], layer.weight, layer.bias)
        with seeing_calls(partial(self._swap, args[0] if args else None)):
            if self.replaced:
                return self.replaced(*args, **kwargs)
            return type(layer).forward(layer, *args, **kwargs)

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, given: Any = None) -> Tensor:
        """`given` is the layer's own input, which `inputs` may be a flattened view of."""
        if inputs.is_nested or inputs.is_sparse:
            return F.linear(inputs, weight, bias)
        shaped = given if isinstance(given, Tensor) and given.numel() == inputs.numel() else inputs
        return products.linear(inputs, weight, bias, self.mode, self.name, shaped.shape[:-1])

    def _swap(self, given: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Finds the product with the layer's weight, or with something made from it, as a masked copy is."""
        if func is F.linear:
            named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            if self._is_weight(named["weight"], transposed=False):
                return self.linear(named["input"], named["weight"], named.get("bias"), given)
        elif func is torch.addmm and not kwargs and self._is_weight(args[-1], transposed=True):
            return self.linear(args[1], args[2].t(), args[0], given)
        elif func in _MATMULS and not kwargs and self._is_weight(args[1], transposed=True):
            return self.linear(args[0], args[1].t(), None, given)
        return func(*args, **kwargs)

    def _is_weight(self, tensor: Tensor, transposed: bool) -> bool:
        layer = self.layer
        inputs, outputs = sizes_of(layer)
        is_anothers = isinstance(tensor, nn.Parameter) and tensor is not layer._parameters.get("weight")
        return not is_anothers and tensor.shape == ((inputs, outputs) if transposed else (outputs, inputs))
