"""What the training step needs to know about how a model is spread over ranks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..precision.policy import Policy
from ..runtime.ranks import Ranks
from ..runtime.subject import Spread
from ..runtime.tensors import size_in_bytes
from ..schema.spec import Wrap
from .layout import Layout
from .repairs import Repairs

T = TypeVar("T")


class ModelWithLoss(nn.Module):
    """What a wrapper wraps: the model with its loss, which may then call any module and read any weight."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], T]) -> T:
        return function()


class Unsharded(Spread):
    """One process with the whole model. The other ways override what differs."""

    def __init__(self, model: nn.Module, layout: Layout, wrap: Wrap, ranks: Ranks, policy: Policy) -> None:
        super().__init__(model, ranks)
        self.model, self.layout, self.wrap, self.policy = model, layout, wrap, policy
        self.repairs = Repairs(self.warnings)
        self.takes_turns = False  # whether each pass is for one of several optimizers, as in a GAN
        # Ranks whose collectives part would hang. The check is slow, so a GPU gets it only at times.
        self.checks_order = True

    def spread(self) -> None:
        """Wraps the model, and leaves the tensors to update in `parameters`, under their own names."""

    def call(self, function: Callable[[], T]) -> T:
        """Runs something that uses the model, such as its loss. Every rank must ask."""
        return function()

    def updates(self, name: str) -> bool:
        return True

    def passing(self, last: bool) -> AbstractContextManager[Any]:
        """Around one micro-batch's forward and backward."""
        return nullcontext()

    def after_backward(self) -> None:
        pass

    def updating(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def after_update(self) -> None:
        pass

    def part(self, name: str, whole: Tensor) -> Tensor:
        """The reverse of `whole`."""
        return whole.to(self.parameters[name].device)

    def resplit(self, name: str, stored: Tensor) -> Tensor:
        """This rank's part, from a checkpoint that may have split it otherwise. Every rank must ask."""
        return stored


class Replicated(Unsharded):
    """Plain data parallelism as memory sees it. Planning uses it, as DDP needs real tensors."""

    def bucket_bytes(self) -> int:
        return size_in_bytes([p for p in self.parameters.values() if p.requires_grad])


class DataParallel(Replicated):
    shares_buffers = True

    def spread(self) -> None:
        # LayerDrop leaves parameters unused.
        self._ddp = nn.parallel.DistributedDataParallel(
            ModelWithLoss(self.model), find_unused_parameters=True
        )
        if self.wrap.reduce_dtype:
            self._ddp.register_comm_hook(getattr(torch, self.wrap.reduce_dtype), reduce_in)
        self._late = self.layout.nests_backward(self.wrap)
        self._trained = [name for name, parameter in self.parameters.items() if parameter.requires_grad]
        self._used: set[str] = set()
        for name in self._trained:
            self.parameters[name].register_post_accumulate_grad_hook(partial(self._note_use, name))

    def _note_use(self, name: str, parameter: Tensor) -> None:
        self._used.add(name)

    def call(self, function: Callable[[], T]) -> T:
        return self._ddp(function)

    @contextmanager
    def passing(self, last: bool) -> Iterator[None]:
        self._used.clear()
        with nullcontext() if last and not self._late else self._ddp.no_sync():
            yield
        # Only the last pass waits for every gradient. A GAN's own loop has a DDP for each network.
        if last and not self.takes_turns and len(self._used) < len(self._trained):
            self.repairs.note("unused in DDP", next(name for name in self._trained if name not in self._used))

    def after_backward(self) -> None:
        if self._late:  # a pass that adds nothing makes DDP average what has accumulated
            reached = next(p for p in self.parameters.values() if p.grad is not None and not p.grad.is_sparse)
            self._ddp(lambda: reached.flatten()[:0].sum()).backward()


def reduce_in(dtype: torch.dtype, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    sent = bucket.buffer().to(dtype) / dist.get_world_size()
    work = dist.all_reduce(sent, async_op=True)
    assert work is not None
    return work.get_future().then(lambda done: bucket.buffer().copy_(done.value()[0]))
