"""Every defect of fairscale's FSDP that we work around."""

from contextlib import nullcontext
from typing import Any

import torch
from fairscale.internal import reduce_scatter_bucketer
from fairscale.nn.data_parallel import fully_sharded_data_parallel as fsdp
from torch import Tensor, nn

from ..tap.patches import Patches


class _NoStream:
    def wait_stream(self, other: object) -> None:
        pass


class _WithoutStreams:
    """Stands for `torch` inside fairscale's FSDP module alone, so that nothing else sees the patch."""

    _stream = _NoStream()

    def __getattr__(self, name: str) -> Any:
        return self if name == "cuda" else getattr(torch, name)

    def is_available(self) -> bool:
        return True  # or _setup_streams makes none, and the first forward raises KeyError

    def Stream(self) -> _NoStream:
        return self._stream

    current_stream = Stream

    def stream(self, stream: _NoStream) -> nullcontext[None]:
        return nullcontext()


def do_without_streams() -> None:
    """It overlaps its collectives on CUDA streams, whatever the device."""
    fsdp.torch = _WithoutStreams()
    Patches({"torch.Tensor.record_stream": lambda _: lambda tensor, stream: None}).apply()


def do_without_nccl() -> None:
    """It calls collectives on flat buffers, in shapes that only NCCL takes."""
    for module in (fsdp, reduce_scatter_bucketer):
        module.enable_nccl_base_collectives = False


class PatchedUnit(fsdp.FullyShardedDataParallel):
    def __init__(self, module: nn.Module, own: list[nn.Parameter], **options: Any) -> None:
        """It refuses bf16 weights, though nothing after this does. Widening and narrowing again is exact."""
        dtype = own[0].dtype if own else torch.float32
        for parameter in own:
            parameter.data = parameter.data.to(torch.float32, copy=True)
        super().__init__(module, **options)
        self.compute_dtype = dtype
        self.reduced_last: set[Tensor] = set()
        self._waiting: dict[Tensor, None] = {}
        for parameter in own:
            parameter.data = parameter.data.to(dtype)

    def _cast_buffers(self, *args: Any, **kwargs: Any) -> None:
        """It casts all buffers to one dtype, whatever the precision mode made of each."""

    def assert_state(self, state: Any) -> None:
        """After backward it insists that every unit took part, which LayerDrop's skipped ones did not."""
        if state not in (fsdp.TrainingState.BACKWARD_PRE, fsdp.TrainingState.BACKWARD_POST):
            super().assert_state(state)

    def _register_post_backward_hooks(self) -> None:
        """It adds a hook to each parameter at every pass and removes none, so a run gets ever slower."""
        for parameter in self.params:
            if torch.is_grad_enabled() and hasattr(parameter, "_shard_bwd_hook"):
                parameter._shard_bwd_hook[1].remove()
        super()._register_post_backward_hooks()

    def _prep_grads_for_backward(self) -> None:
        """It takes a one-element gradient for an unreduced one, so accumulating averages it twice."""
        for parameter in self.params:
            if parameter._is_sharded and parameter.grad is not None and parameter.grad.shape == (1,):
                parameter._saved_grad_shard, parameter.grad = parameter.grad.data, None
        super()._prep_grads_for_backward()

    def _rebuild_full_params(self, force_full_precision: bool = False) -> Any:
        """On one rank it slices weights that it has not flattened, which fails for a scalar."""
        for parameter in self.params:
            if not parameter.dim():
                parameter.data = parameter.data.reshape(1)
        return super()._rebuild_full_params(force_full_precision)

    def _setup_streams(self) -> None:
        """After backward it frees every unit's gathered weights, but prepares a unit only when called."""
        for unit in self._units():
            for parameter in unit.params:
                unit._init_param_attributes(parameter)
        super()._setup_streams()

    def _post_backward_hook(self, parameter: Tensor, *unused: Any) -> None:
        """It shards a weight again at its first gradient, while another checkpointed block may need it."""
        if parameter in self.reduced_last:
            self._waiting[parameter] = None
        else:
            super()._post_backward_hook(parameter)

    def _wait_for_post_backward(self) -> None:
        """It leaves the root's frozen and unused parameters gathered."""
        for unit in self._units():
            while unit._waiting:
                super(PatchedUnit, unit)._post_backward_hook(unit._waiting.popitem()[0])
        super()._wait_for_post_backward()
        self._free_full_params()
        self._use_fp32_param_shard()

    def _units(self) -> list["PatchedUnit"]:
        return [module for module in self.modules() if isinstance(module, PatchedUnit)]
