"""The pass that a 16-bit step is held against: fp32, but for modules that refuse it, as flash-attn does."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..precision import islands
from ..precision.policy import Handle, Policy
from ..runtime.tensors import map_tensors, tensors_in, widen
from . import exceptions
from .moment import Moment
from .replay import Observer, Replayed, Replayer


@dataclass(frozen=True)
class _Call:
    """How the run itself calls a module."""

    inputs: list[torch.dtype]
    autocast: torch.dtype | None


@dataclass(frozen=True)
class Reference(Policy):
    narrow: dict[str, _Call] = field(default_factory=dict)  # the modules that run as they do in the run
    narrow_weights: torch.dtype = torch.float32

    def apply(self, model: nn.Module) -> list[Handle]:
        handles = super().apply(model)
        for name, call in self.narrow.items():
            module, boundary = model.get_submodule(name), _AsInTheRun(call, self.device.type)
            islands.cast_weights(module, self.narrow_weights, [])
            handles.append(module.register_forward_pre_hook(boundary.enter, with_kwargs=True))
            handles.append(module.register_forward_hook(boundary.leave, always_call=True))
        return handles


def reference_for(
    replayer: Replayer, moment: Moment, policy: Policy, in_fp32: Replayed | None = None
) -> tuple[Reference, Replayed]:
    """With the step in it. `in_fp32` is the step in plain fp32, where that has been run."""
    reference = Reference(replayer.fp32.mode, policy.device)
    replayed = in_fp32 or replayer.run(moment, reference)
    names = {module: name for name, module in replayer.model.named_modules()}
    while replayed.error and exceptions.refuses_fp32(replayed.error):
        refusing = type(replayer.model.get_submodule(exceptions.raised_at(replayed.error, names).module))
        calls = _Calls(
            [name for module, name in names.items() if type(module) is refusing], policy.device.type
        )
        replayer.run(moment, policy, calls)
        seen = reference.narrow | calls.seen
        narrow = {
            name: seen[name] for name in seen if not any(islands.contains(n, name) for n in seen if n != name)
        }
        if "" in narrow or narrow.keys() == reference.narrow.keys():
            break
        mode = replace(reference.mode, scale_loss=policy.mode.scale_loss)  # for those modules' gradients
        reference = Reference(mode, policy.device, narrow=narrow, narrow_weights=policy.weights)
        replayed = replayer.run(moment, reference)
    return reference, replayed


class _Calls(Observer):
    def __init__(self, names: list[str], device: str) -> None:
        self.seen: dict[str, _Call] = {}
        self._names, self._device = names, device

    @contextmanager
    def forward(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for name in self._names:
                module = model.get_submodule(name)
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(self._see, name), with_kwargs=True)
                )
            yield

    def _see(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        autocast = torch.get_autocast_dtype(self._device) if torch.is_autocast_enabled(self._device) else None
        self.seen.setdefault(name, _Call([tensor.dtype for tensor in tensors_in((args, kwargs))], autocast))

    def wants_backward(self, loss: Tensor) -> bool:
        return False


class _AsInTheRun:
    """It sets autocast's state itself, as a replay in fp32 keeps every `torch.autocast` off."""

    def __init__(self, call: _Call, device: str) -> None:
        self._call, self._device = call, device
        self._before: list[tuple[bool, torch.dtype]] = []

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._before.append((torch.is_autocast_enabled(self._device), torch.get_autocast_dtype(self._device)))
        if self._call.autocast:
            self._set(True, self._call.autocast)
        dtypes = iter(self._call.inputs)

        def as_in_the_run(tensor: Tensor) -> Tensor:
            dtype = next(dtypes, tensor.dtype)
            return tensor.to(dtype) if tensor.is_floating_point() and dtype.is_floating_point else tensor

        return map_tensors(as_in_the_run, (args, kwargs))

    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self._before:
            self._set(*self._before.pop())
        torch.clear_autocast_cache()
        return widen(output)

    def _set(self, enabled: bool, dtype: torch.dtype) -> None:
        torch.set_autocast_enabled(self._device, enabled)
        torch.set_autocast_dtype(self._device, dtype)
