"""Activation checkpointing for one block, with its buffers updated once and its recomputation watched."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

from ..runtime.storage import off_device
from ..runtime.tensors import tensors_in
from ..schema.spec import SELECTIVE, Wrap
from .recomputation import Outputs, RecomputationCheck
from .repairs import Repairs
from .repeatable import RepeatableCall
from .selective import keeping_products


def add_checkpointing(
    block: nn.Module, wrap: Wrap, device: torch.device, check: RecomputationCheck, repairs: Repairs
) -> None:
    """Replaces a method of this one instance, so the block keeps its place, name and class."""
    # FSDP gathers parameters in hooks, which run inside _call_impl and outside forward.
    method = "_call_impl" if wrap.order == "outside" else "forward"
    plain = getattr(block, method)
    keeping = keeping_products if str(wrap.checkpoint) == SELECTIVE else noop_context_fn
    # Recomputation stops early through an exception, which TorchScript turns into an error.
    can_stop = not any(isinstance(module, torch.jit.ScriptModule) for module in block.modules())

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return plain(*args, **kwargs)
        # Only positional tensors are saved through hooks, and so can be offloaded. One that is passed twice
        # must stay one: MultiheadAttention takes another path when its query is not its key.
        tensors = list(dict.fromkeys(tensors_in((args, kwargs))))
        call = _Call(block, plain, (args, kwargs), tensors, device, check)
        if wrap.backend == "fairscale":
            from .fairscale_backend import checkpoint_call

            if (
                torch.is_autocast_enabled(device.type)
                and torch.get_autocast_dtype(device.type) is torch.bfloat16
            ):
                repairs.note("autocast")
            with (
                _host_storage(device) if wrap.offload_activations and device.type == "cpu" else nullcontext()
            ):
                return checkpoint_call(block, call, tensors, wrap.offload_activations)
        with _host_storage(device) if wrap.offload_activations else nullcontext():
            return checkpoint(
                call,
                *tensors,
                use_reentrant=False,
                early_stop=can_stop and not check.active,
                context_fn=keeping,
            )

    setattr(block, method, checkpointed)


class _Call(RepeatableCall):
    """Also restores autocast, and has the two runs compared."""

    def __init__(
        self,
        block: nn.Module,
        plain: Callable[..., Any],
        arguments: Any,
        tensors: list[Tensor],
        device: torch.device,
        check: RecomputationCheck,
    ) -> None:
        super().__init__(block, plain, arguments, tensors)
        self.block, self.check = block, check
        # fairscale restores only whether CUDA's autocast was on, not its dtype.
        kind = device.type
        self.autocast = (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        self.outputs: Outputs = []

    def copy_of(self, buffer: Tensor) -> Tensor:
        with off_device():
            return buffer.clone()

    def __call__(self, *tensors: Tensor) -> Any:
        if self.arguments is not None:
            output = self._recorded(tensors, self.outputs)
            self.check.note_updated(self.block, self.buffers)
            return output
        again: Outputs = []
        with torch.autocast(*self.autocast):
            output = self._recorded(tensors, again)
        self.check.compare(self.outputs, again)
        return output

    def _recorded(self, tensors: tuple[Tensor, ...], outputs: Outputs) -> Any:
        with self.check.recording(self.block, outputs):
            return self.check.saw(self.block, super().__call__(*tensors), outputs)


def _host_storage(device: torch.device) -> AbstractContextManager[None]:
    if device.type == "cuda":
        return torch.autograd.graph.save_on_cpu(pin_memory=True)

    def to_host(tensor: Tensor) -> Tensor:
        with off_device():
            return tensor.detach().clone()

    return torch.autograd.graph.saved_tensors_hooks(to_host, Tensor.clone)
