"""The recipe that a script's recorded steps make."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import InputError
from ..diagnosis import exceptions
from ..runtime import randomness, ranks
from ..runtime.tensors import local, sample
from .copies import plain_copy
from .tape import Setting, Tape

_SAME_LOSS = 0.1  # the share by which a replay in fp32 may differ from the script's own first loss
_NOT_SETTINGS = ("initial_lr", "param_names", "capturable")

Batch = list[dict[str, Any]]  # micro-batches, each with its `tape`, `tensors`, and a `factor` for its loss


@dataclass(frozen=True)
class OptimizerSettings:
    kind: type[Optimizer]
    groups: list[dict[str, Any]]  # with the names of their parameters
    defaults: dict[str, Any]


@dataclass
class Taken:
    model: nn.Module  # in fp32 on the CPU, before its first update
    setting: Setting
    optimizer: OptimizerSettings
    first_loss: float
    clip_norm: float | None
    steps: list[list[Tape]] = field(default_factory=list)
    rates: list[list[float]] = field(default_factory=list)  # of each group, step by step


class ScriptRecipe:
    def __init__(self, name: str, taken: Taken, steps: int) -> None:
        """It trains on the first so many `steps`, of however many were taken."""
        if not taken.rates:
            raise InputError("it has no torch optimizer, and ended before its own update could be measured")
        taken = replace(taken, steps=taken.steps[:steps], rates=taken.rates[:steps])
        self._name, self._taken = name, taken
        self._peaks = list(map(max, zip(*taken.rates, strict=False)))
        self._frozen = [name for name, module in taken.model.named_modules() if not module.training]
        self._sums_rows = False

    def fingerprint(self) -> str:
        """Equal for two runs of the script that began with the same weights and batches."""
        taken = self._taken
        batches = (each.value for tapes in taken.steps[:2] for tape in tapes for each in tape.batch)
        sums = [
            float(sample(local(each).real).double().cumsum(0).sum())
            for each in (*taken.model.parameters(), *batches)
        ]
        return hashlib.sha256(repr(sums).encode()).hexdigest()[:12]

    def build(self) -> nn.Module:
        return plain_copy(self._taken.model, with_weights=True)

    def batches(self) -> Iterator[Batch]:
        for tapes in self._taken.steps:
            yield [
                {"tape": tape, "tensors": [each.value for each in tape.batch], "factor": 1.0}
                for tape in tapes
            ]

    def parts(self, batch: Batch, pieces: int) -> list[Batch]:
        """The script's micro-batches, whole or in pieces. The step's loss is the mean of theirs."""
        found = []
        for piece in range(pieces):
            for micro_batch in batch:
                tape, tensors = micro_batch["tape"], micro_batch["tensors"]
                if pieces > 1:
                    size = max(1, tape.rows // pieces)
                    tensors = tape.take_rows(
                        tensors, [row % tape.rows for row in range(piece * size, (piece + 1) * size)]
                    )
                factor = len(batch) * (pieces if self._sums_rows else 1)
                found.append([{"tape": tape, "tensors": tensors, "factor": float(factor)}])
        return found

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        for name in self._frozen:  # such as batch norms that the script keeps in eval mode
            model.get_submodule(name).training = False
        setting = self._taken.setting
        losses = [each["tape"].loss(model, setting, each["tensors"]) * each["factor"] for each in batch]
        return torch.stack(losses).sum()

    def optimizer(self, params: list[Tensor], model: nn.Module) -> Optimizer:
        settings, weights = self._taken.optimizer, dict(model.named_parameters())
        groups = [
            {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
            | {"params": [weights[name] for name in group["params"]], "lr": rate}
            for group, rate in zip(settings.groups, self._peaks, strict=False)
        ]
        defaults = {key: value for key, value in settings.defaults.items() if key not in _NOT_SETTINGS}
        return settings.kind(groups, **defaults)

    def clip_norm(self) -> float | None:
        return self._taken.clip_norm

    def lr_factors(self, update: int) -> list[float]:
        rates = self._taken.rates[update % len(self._taken.rates)]
        return [rate / peak if peak else 1.0 for rate, peak in zip(rates, self._peaks, strict=False)]

    def data_source(self) -> str:
        return f"the first {len(self._taken.steps):,} steps of {self._name}"

    def notes(self) -> list[str]:
        taken = self._taken
        optimizer = f"{taken.optimizer.kind.__name__} at up to {max(self._peaks):.3g}"
        clipping = f", clipped at {taken.clip_norm:g}" if taken.clip_norm else ""
        micro_batches = f" of {len(taken.steps[0])} micro-batches" if len(taken.steps[0]) > 1 else ""
        steps = f"{len(taken.steps):,} steps{micro_batches}"
        return [f"Took {type(taken.model).__name__}, {optimizer}{clipping}, and the batches of {steps}."]

    def verify(self, pieces: int) -> None:
        """Raises InputError unless the first micro-batch gives its loss again, whole and in pieces."""
        taken, first = self._taken, next(self.batches())[:1]
        with randomness.preserved(), ranks.alone():
            try:
                model = self.build()
                self.optimizer([], model)
                loss = first[0]["tape"].loss(model, replace(taken.setting, faithful=True))
            except Exception as error:
                raise InputError(
                    f"on a copy of its model, its step raises {exceptions.summary(error)}"
                ) from None
            whole = float(loss.detach())
            if _reaches(loss, set(taken.model.parameters())):
                raise InputError("its model's code uses the model through a global variable, and not `self`")
            if math.isfinite(taken.first_loss) and not _close(whole, taken.first_loss):
                raise InputError(
                    f"its first loss is {taken.first_loss:.4g}, but {whole:.4g} on a copy of its model"
                )
            if pieces > 1:
                self._verify_pieces(model, first, pieces, whole)

    def _verify_pieces(self, model: nn.Module, batch: Batch, pieces: int, whole: float) -> None:
        rows = batch[0]["tape"].rows
        if not rows or rows % pieces:
            raise InputError(
                f"its batches of {rows} rows do not divide into {pieces} for ranks and train.accumulate"
            )
        try:
            total = sum(float(self.loss(model, part).detach()) for part in self.parts(batch, pieces))
        except Exception as error:
            reason = f"its step does not run on a part of a batch, as ranks need: {exceptions.summary(error)}"
            raise InputError(reason) from None
        self._sums_rows = abs(total - whole) < abs(total / pieces - whole)


def _reaches(loss: Tensor, weights: set[nn.Parameter]) -> bool:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if getattr(node, "variable", None) in weights:
                return True
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return False


def _close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_SAME_LOSS, abs_tol=_SAME_LOSS / 10)
