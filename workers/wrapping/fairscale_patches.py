"""fairscale's FSDP assumes CUDA streams and NCCL. These patches let the same code run on gloo."""

from contextlib import nullcontext
from typing import Any

import torch


class _NoStream:
    def wait_stream(self, other: object) -> None:
        pass

    def synchronize(self) -> None:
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

    def synchronize(self) -> None:
        pass


def patch_for_cpu() -> None:
    from fairscale.internal import reduce_scatter_bucketer
    from fairscale.nn.data_parallel import fully_sharded_data_parallel

    for module in (fully_sharded_data_parallel, reduce_scatter_bucketer):
        module.enable_nccl_base_collectives = False
    fully_sharded_data_parallel.torch = _WithoutStreams()
    torch.Tensor.record_stream = lambda self, stream: None  # type: ignore[method-assign, assignment]
