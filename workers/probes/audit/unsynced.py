"""Whether ranks that should hold the same weights drift apart."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.live_objects import instances_of
from ...runtime.tensors import is_sharded, sample
from ...schema import thresholds
from ...schema.records import Finding
from ...schema.vocabulary import Mistake, Severity
from ...watch.probe import Unseen
from ...watch.watch import Watch
from . import Audit, module_of, some_of

_VALUES = 16  # of each weight
_SOON, _NEVER = 8, 2048  # steps apart, after which it is told; and after which no averaging is expected


class Unsynced(Audit):
    check, looks_back = Mistake.UNSYNCED, True

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._weights = {
            name: weight
            for name, weight in self.subject.parallel.parameters.items()
            if weight.requires_grad and weight.is_floating_point() and weight.numel() >= 1
            if not (is_sharded(weight) or getattr(weight, "_fsdp_flattened", False))
        }
        self._first: Tensor | None = None
        self._began_apart: set[str] = set()
        self._apart: list[str] = []
        self._since, self._looked, self._distance, self._share = 0, 0, 0.0, 0.0
        self._is_averaged = self._shares_gradients = False

    def applies(self) -> bool:
        return super().applies() and self.subject.spec.world_size > 1 and bool(self._weights)

    def is_due(self) -> bool:
        may_rest = not self._apart and self.watch.step > _SOON and self.watch.step % _SOON > 0
        return self.watch.is_due(self.pace) and not (self._is_averaged or may_rest)

    def updating(self) -> AbstractContextManager[Any]:
        """Before the update, as a loop may average its weights just after one."""
        weights = list(self._weights.values())
        gradients = [
            None if weight.grad is None or weight.grad.is_sparse else weight.grad for weight in weights
        ]
        tables = self.subject.ranks.gather(torch.stack([_table(weights), _table(gradients)]))
        if len(tables) > 1 and len({table.shape for table in tables}) == 1:
            self._compare(*torch.stack(tables).unbind(1))
        return nullcontext()

    def _compare(self, weights: Tensor, gradients: Tensor) -> None:
        distances = (weights - weights[0]).norm(dim=2).amax(0)
        if self._first is None:
            self._first = weights[0]
            self._began_apart = {name for name, far in zip(self._weights, distances, strict=True) if far}
        moved = (weights[0] - self._first).norm(dim=1)
        apart = distances > thresholds.DRIFT_SHARE * moved
        distance = float(distances[apart].norm())
        # Between looks that are far apart, they may have drifted again since.
        share = thresholds.AVERAGED_SHARE ** (3 if self.watch.step == self._looked + 1 else 1)
        self._is_averaged |= bool(self._apart) and distance < share * self._distance
        self._since = self._since if self._apart else self.watch.step
        self._apart = [name for name, far in zip(self._weights, apart, strict=True) if far]
        self._looked, self._distance = self.watch.step, distance
        self._share = distance / float(weights[0, apart].norm() + 1e-30)
        self._shares_gradients = bool((gradients[:, apart] == gradients[0, apart]).all())

    def examine(self) -> Iterator[Finding]:
        steps = self.watch.step - self._since
        if self.subject.ranks.size == 1 and self._first is None:
            raise Unseen("Not every rank is watched, so their weights cannot be compared.")
        if self._is_averaged:
            self.measured.withdraw(Mistake.UNSYNCED)
        if self._is_averaged or not self._apart or steps < _SOON:
            return
        is_sure = self.watch.last or steps >= _NEVER
        if not is_sure and self.has_found(*Severity):
            return
        what = f"The ranks' copies of {some_of(self._apart)} differ by {self._share:.1%}"
        if self._began_apart.issuperset(self._apart):
            how, is_sure = "were never the same", self._shares_gradients
            cure = "Broadcast the weights from rank 0 before training, as DistributedDataParallel does."
        elif self._shares_gradients:
            how = "drift apart though their gradients are the same"
            cure = "Give every rank the same optimizer, rate, schedule and clipping, and step them all."
        else:
            how = "drift apart, as their gradients are not averaged"
            cure = "Put them inside the DistributedDataParallel wrapper, and call that and not its module."
            is_sure |= self._goes_around_ddp()
        yield self.finding(
            f"{what}. They {how}, and were not brought together in {steps:,} steps. Each rank trains a model "
            "of its own, and only one of them is saved.",
            cure,
            self.conduct.line,
            is_sure,
            module=module_of(self._apart),
        )

    def _goes_around_ddp(self) -> bool:
        wrappers = instances_of(nn.parallel.DistributedDataParallel)
        holds = any(
            wrapper.module in self.subject.names for wrapper in wrappers if hasattr(wrapper, "module")
        )
        return holds and not self.conduct.calls_ddp


def _table(tensors: list[Any]) -> Tensor:
    table = torch.zeros(
        len(tensors), _VALUES, device=next((t.device for t in tensors if t is not None), "cpu")
    )
    for row, tensor in zip(table, tensors, strict=True):
        if tensor is not None:
            values = sample(tensor, _VALUES)[:_VALUES]
            row[: len(values)] = values
    return table.cpu()
