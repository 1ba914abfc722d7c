"""Which weights a model holds, and which of them a forward pass uses."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..diagnosis.moment import Moment
from ..diagnosis.replay import Observer
from ..diagnosis.source_lines import model_line
from ..precision.islands import is_container
from ..runtime.module_state import hookable
from ..runtime.tensors import floats_in, tensors_in
from ..schema import thresholds
from ..tap.ops import seeing_calls


def unregistered(modules: dict[str, nn.Module]) -> Iterator[tuple[str, Tensor, nn.Module]]:
    """Weights that `parameters()` lacks, as in a plain list of layers, each with the module that has it."""
    known = set(modules.values())
    for name, module in modules.items():
        for key, value in vars(module).items():
            members = {"": value} if not isinstance(value, list | tuple | dict) else value
            items = members.items() if isinstance(members, dict) else enumerate(members)
            for index, item in items if not key.startswith("_") else ():
                path = ".".join(filter(None, (name, key, str(index))))
                if isinstance(item, Tensor) and item.is_leaf:
                    yield path, item, module
                elif isinstance(item, nn.Module) and item not in known:
                    yield from (
                        (f"{path}.{inner}", weight, item) for inner, weight in item.named_parameters()
                    )


def shaken(moment: Moment, ungraded: list[str], model: nn.Module) -> Moment:
    """With the weights that do get a gradient moved at random, about as far as training may move them."""
    generator, weights = torch.Generator().manual_seed(0), dict(moment.weights)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and name not in ungraded and floats_in(weights.get(name)):
            value = weights[name].float()
            size = max(thresholds.SHAKEN_SHARE * float(value.square().mean().sqrt()), thresholds.LEAST_SHAKE)
            weights[name] = value + size * torch.randn(value.shape, generator=generator).to(value.device)
    return replace(moment, weights=weights)


class Reads(Observer):
    def __init__(self, wanted: set[str]) -> None:
        self.seen: dict[str, tuple[str, str]] = {}  # each with the op and line of its last use
        self.under_no_grad: set[str] = set()
        self._wanted = wanted
        self._names: dict[Tensor, str] = {}
        # The weights of the members of one list that were given one input, as experts or heads are.
        self._rivals: dict[tuple[str, Tensor, str], set[str]] = defaultdict(set)

    def was_passed_over(self, name: str) -> bool:
        """Whether the same weight of a rival has had a gradient. This one's turn may yet come."""
        return any(name in rivals and rivals - self._wanted for rivals in self._rivals.values())

    @contextmanager
    def forward(self, model: nn.Module) -> Iterator[None]:
        self._names = {weights: name for name, weights in model.named_parameters() if name in self._wanted}
        with ExitStack() as hooks:
            for name, module in hookable(model.named_modules()):
                if name and is_container(model.get_submodule(name.rpartition(".")[0])):
                    note = lambda member, args, name=name: self._note_rival(name, member, args)  # noqa: E731
                    hooks.enter_context(module.register_forward_pre_hook(note))
            with seeing_calls(self._see):
                yield

    def _note_rival(self, name: str, member: nn.Module, args: Any) -> None:
        for given in floats_in(args[:1]):
            for key, weights in member.named_parameters():
                if weights.requires_grad:
                    self._rivals[name.rpartition(".")[0], given, key].add(f"{name}.{key}")

    def _see(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if floats_in(result) and not getattr(func, "__name__", "").startswith("new_"):
            for name in (self._names[t] for t in tensors_in((args, kwargs)) if t in self._names):
                self.seen[name] = getattr(func, "__name__", "").strip("_"), model_line(sys._getframe())
                # A reentrant checkpoint turns gradients off too, as every custom function does.
                if not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled():
                    self.under_no_grad.add(name)
        return result
