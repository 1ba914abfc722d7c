"""What the training step needs to know about how a model is spread over ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..ranks import Ranks
from ..spec import Wrap
from ..tensors import size_in_bytes
from .layout import Layout


class Unsharded:
    """One process with the whole model. The other ways override what differs."""

    shares_buffers = False  # whether each forward pass starts from rank 0's buffers
    sharded = False

    def __init__(self, model: nn.Module, layout: Layout, wrap: Wrap, ranks: Ranks) -> None:
        self.model, self.layout, self.wrap, self.ranks = model, layout, wrap, ranks
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())

    def spread(self) -> None:
        """Wraps the model, and leaves the tensors to update in `parameters`, under their own names."""

    def updates(self, name: str) -> bool:
        return True

    def copies(self, name: str) -> int:
        """How many ranks hold the same gradient values."""
        return self.ranks.size

    def accumulating(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def after_backward(self) -> None:
        pass

    def after_update(self) -> None:
        pass

    def after_validation(self) -> None:
        pass

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        """A parameter, or a tensor laid out like it, in one piece. Every rank must ask."""
        return tensor

    def collect(self, name: str, tensor: Tensor | None) -> Tensor | None:
        """The same for a gradient or a master weight, which only the ranks that update it have."""
        return None if tensor is None else self.whole(name, tensor)

    def part(self, name: str, whole: Tensor) -> Tensor:
        """The reverse of `whole`."""
        return whole.to(self.parameters[name].device)

    def bucket_bytes(self) -> int:
        """Device memory that the wrapper holds where no op shows it."""
        return 0


def route_calls(model: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Sends `model(...)` through a wrapper, so that a loss still gets the user's own module to look at."""
    direct = model._call_impl
    inside = False

    def routed(*args: Any, **kwargs: Any) -> Any:
        nonlocal inside
        if inside:
            return direct(*args, **kwargs)
        inside = True
        try:
            return wrapper(*args, **kwargs)
        finally:
            inside = False

    model._call_impl = routed  # type: ignore[method-assign]


class Replicated(Unsharded):
    """Plain data parallelism as memory sees it. Planning uses it, as DDP needs real tensors."""

    def bucket_bytes(self) -> int:
        return size_in_bytes([p for p in self.parameters.values() if p.requires_grad])


class DataParallel(Replicated):
    shares_buffers = True

    def spread(self) -> None:
        # LayerDrop leaves parameters unused.
        self._ddp = nn.parallel.DistributedDataParallel(self.model, find_unused_parameters=True)
        if self.wrap.reduce_dtype:
            self._ddp.register_comm_hook(getattr(torch, self.wrap.reduce_dtype), _reduce_in)
        route_calls(self.model, self._ddp)

    def accumulating(self) -> AbstractContextManager[Any]:
        return self._ddp.no_sync()


def _reduce_in(dtype: torch.dtype, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    sent = bucket.buffer().to(dtype) / dist.get_world_size()
    work = dist.all_reduce(sent, async_op=True)
    assert work is not None
    return work.get_future().then(lambda done: bucket.buffer().copy_(done.value()[0]))


def receive_weights(module: nn.Module, ranks: Ranks, done: set[Tensor]) -> None:
    """Fills a unit's parameters from rank 0, just before they are sharded."""
    for parameter in module.parameters():
        if parameter in done:
            continue
        if parameter.is_meta:
            empty = torch.empty_like(parameter, device=ranks.device)
            torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))
        parameter.data = parameter.data.to(ranks.device).contiguous()
        if ranks.size > 1:
            dist.broadcast(parameter.data, src=0)
