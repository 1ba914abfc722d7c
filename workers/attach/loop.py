"""A user's loop as a Subject."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..runtime.subject import Part, Piece, Rerun, Spread, Subject
from ..runtime.tensors import HALF, is_sharded, local
from ..schema.spec import Spec
from ..watch.probe import Unseen
from .copies import plain_copy
from .events import Pass
from .isolation import isolated, redirected
from .models import Roots
from .peers import Parted, Peers, rank_and_size
from .recorder import Habits
from .tape import Setting, Tape

_FAMILIES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_SHARDS_ELSEWHERE = "Its weights are sharded, and not every rank's watcher is at hand."


def precision_of(roots: Roots, habits: Habits) -> tuple[str, torch.dtype | None]:
    """The nearest of our modes to what the loop does, and the 16-bit format that it computes in."""
    if habits.copied_from:
        return f"{_FAMILIES[habits.copied_from]}-master", habits.copied_from
    weights = list((roots.parameters() | roots.loose).values())
    if habits.autocast:  # which brings frozen weights of any format to its own
        weights = [weight for weight in weights if weight.requires_grad] or weights
    sizes = Counter[torch.dtype]()
    for weight in weights:
        sizes[weight.dtype] += weight.numel()
    held = max(sizes, key=sizes.__getitem__, default=None)
    if held in HALF:
        return f"{_FAMILIES[held]}-true", held
    for module in roots.names:
        policy = module._get_fsdp_state()._mp_policy if hasattr(module, "_get_fsdp_state") else None  # type: ignore[operator]
        if policy and policy.param_dtype in HALF:
            return f"{_FAMILIES[policy.param_dtype]}-master", policy.param_dtype
    if habits.autocast in HALF:
        return f"{_FAMILIES[habits.autocast]}-mixed", habits.autocast
    return "fp32", None


def kept_in_fp32(roots: Roots) -> list[str]:
    """Modules that a model with 16-bit weights holds in fp32 of its own accord."""
    return [
        name
        for module, name in roots.names.items()
        if not module._modules and {weight.dtype for weight in module.parameters()} == {torch.float32}
    ]


class MicroBatch:
    """No dataclass, so that a replay does not look inside, and leaves its tensors' formats to the tape."""

    def __init__(self, of: Pass, tensors: Sequence[Tensor] | None = None, model_only: bool = False) -> None:
        """`tensors` stand in for the recorded batch."""
        self.of, self.tensors, self.model_only = of, tensors, model_only

    @property
    def tape(self) -> Tape:
        return self.of.tape


class Weights(Spread):
    ranks: Peers

    def __init__(self, roots: Roots, peers: Peers, under_ddp: bool) -> None:
        super().__init__(nn.Module(), peers)
        self.parameters = roots.parameters() | roots.loose
        self.sharded, self.shares_buffers = any(map(is_sharded, self.parameters.values())), under_ddp

    @property
    def shards(self) -> int:
        return 1  # a sharded weight has its whole shape

    def whole(self, name: str, tensor: Any) -> Tensor:
        """On the host, and by our own connections: on the loop's, an unwatched rank would be stuck."""
        if not is_sharded(tensor):
            return tensor
        whole = own = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
        mesh, is_a_copy = tensor.device_mesh, False
        for dim, (place, index) in enumerate(zip(tensor.placements, mesh.get_coordinate(), strict=True)):
            if place.is_replicate():
                is_a_copy |= index > 0
            else:
                length = own.shape[place.dim]
                size = math.ceil(length / mesh.size(dim))
                start = min(index * size, length)
                own = own.narrow(place.dim, start, min(size, length - start))
        if not is_a_copy:
            own.copy_(local(tensor))
        try:
            if mesh.size() > 1:
                self.ranks.put_together(whole)
        except Parted:
            raise Unseen(_SHARDS_ELSEWHERE) from None
        return whole


@dataclass(kw_only=True)
class Loop(Subject):
    parallel: Weights
    is_live: bool = True
    own_hooks: set[int] = field(default_factory=set)  # ids of the hooks with which it was healed
    called: list[Any] = field(default_factory=list)  # by the step beside its model, such as a teacher

    def why_not_replayed(self, batch: list[MicroBatch], healthy: bool) -> str:
        tapes, weights = [each.tape for each in batch], self.parallel.parameters.values()
        self.called = [call.function for tape in tapes for call in tape.calls]
        meshes: set[Any] = {weight.device_mesh for weight in weights if is_sharded(weight)}  # type: ignore[attr-defined]
        if any(
            mesh.size() > 1 and not mesh.size() == rank_and_size()[1] == self.ranks.size for mesh in meshes
        ):
            return _SHARDS_ELSEWHERE
        if any(hasattr(weight, "ds_id") for weight in weights):
            return "Its weights are partitioned by ZeRO's stage 3."
        if next(self.model.parameters(), None) is None:
            return "It trains no module, but only tensors outside one."
        if any(constant.value.is_meta for tape in tapes for constant in tape.constants):
            return "The step's inputs were too large to keep."
        if healthy and not all(tape.complete for tape in tapes):
            return "A part of the loss comes by a way that is not recorded, such as a hook or compiled code."
        recurrent = (module for module in self.names if isinstance(module, nn.RNNBase) and module.dropout)
        if healthy and self.ranks.device.type == "cuda" and any(True for _ in recurrent):
            return "A replay sets the random state, after which cuDNN's RNNs would draw other dropout masks."
        return ""


def loop_of(
    roots: Roots, spec: Spec, setting: Setting, optimizers: list[Optimizer], peers: Peers, under_ddp: bool
) -> Loop:
    model = roots.model

    def loss(twin: nn.Module, part: MicroBatch) -> Tensor:
        with redirected(loop, twin):
            return part.tape.loss(twin, setting, part.tensors, part.model_only)

    rerun = Rerun(
        build=lambda: plain_copy(model, with_weights=False, without_hooks=loop.own_hooks),
        loss=loss,
        parts=lambda batch, _: list(map(Part, batch)),
        pieces=_pieces,
        tensors=_tensors,
        with_tensors=lambda micro, new: MicroBatch(micro.of, list((_tensors(micro) | new).values())),
        isolated=lambda twin: isolated(loop, twin, loop.called),
        without_loss=lambda batch: [MicroBatch(each.of, each.tensors, model_only=True) for each in batch],
    )
    loop: Loop = Loop(
        spec=spec,
        ranks=peers,
        model=model,
        names=roots.names,
        parallel=Weights(roots, peers, under_ddp),
        optimizers=optimizers,
        updated={},
        rerun=rerun,
    )
    return loop


def _tensors(micro: MicroBatch) -> dict[str, Tensor]:
    return {f"input {index}": constant.value for index, constant in enumerate(micro.tape.batch)}


def _pieces(batch: list[MicroBatch], step: int) -> list[Piece]:
    def with_rows(micro: MicroBatch, tensors: list[Tensor], rows: list[int]) -> list[MicroBatch]:
        return [MicroBatch(micro.of, micro.tape.take_rows(tensors, rows), micro.model_only)]

    pieces = []
    for index, micro in enumerate(batch):
        name = f"batch {micro.of.number:,}" + (f" (micro-batch {index} of its step)" if batch[1:] else "")
        tensors = [constant.value for constant in micro.tape.batch]
        pieces.append(Piece(name, [micro], tensors, micro.tape.rows, partial(with_rows, micro, tensors)))
    return pieces
