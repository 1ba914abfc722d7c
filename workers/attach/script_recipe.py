"""The recipe that a script's recorded steps make."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import InputError
from ..diagnosis import exceptions
from ..runtime import randomness, ranks
from ..runtime.conduct import Clip, Recorded
from ..runtime.tensors import local, sample
from ..schema.spec import Spec, Train
from .copies import plain_copy
from .tape import Setting, Tape

_SAME_LOSS = 0.1  # the share by which a replay in fp32 may differ from the script's own first loss
_NOT_SETTINGS = ("initial_lr", "param_names", "capturable")

Batch = list[dict[str, Any]]  # micro-batches: their `step`, `tape`, `tensors`, and a `factor` for the loss


@dataclass(frozen=True)
class OptimizerSettings:
    kind: type[Optimizer]
    groups: list[dict[str, Any]]  # with the names of their parameters
    defaults: dict[str, Any]
    turn: int  # the same for those that step on one loss


@dataclass(frozen=True)
class TakenStep:
    """One loss, and the updates that follow from it."""

    tapes: list[Tape]
    turn: int
    groups: list[dict[str, Any]]  # the rate and other numbers of each optimizer's groups
    clips: list[Clip]
    resting: list[str]  # modules in evaluation mode


@dataclass(frozen=True)
class Taken:
    model: nn.Module  # in fp32 on the CPU, before its first update
    setting: Setting
    optimizers: list[OptimizerSettings]
    steps: list[TakenStep]
    first_loss: float  # of the first micro-batch
    recorded: Recorded


class ScriptRecipe:
    def __init__(self, name: str, taken: Taken, spec: Spec) -> None:
        """It trains on the first steps, of however many were taken."""
        is_whole = spec.world_size * spec.train.accumulate == 1
        setting = replace(taken.setting, same_random=is_whole and not (spec.seed or spec.replica))
        self._name, self._taken = (
            name,
            replace(taken, steps=taken.steps[: spec.script_steps], setting=setting),
        )
        rates = ([group["lr"] for group in step.groups] for step in self._taken.steps)
        self._peaks = list(map(max, zip(*rates, strict=False)))
        self._sums_rows = False
        self._ever_resting = {name for step in self._taken.steps for name in step.resting}
        self.turns = [each.turn for each in taken.optimizers]
        self.recorded = replace(taken.recorded, is_followed=setting.same_random and _changes_nothing(spec))

    def fingerprint(self) -> str:
        """Equal for two runs of the script that began with the same weights and batches."""
        taken = self._taken
        batches = (each.value for step in taken.steps[:2] for tape in step.tapes for each in tape.batch)
        sums = [
            float(sample(local(each).real).double().cumsum(0).sum())
            for each in (*taken.model.parameters(), *batches)
        ]
        return hashlib.sha256(repr(sums).encode()).hexdigest()[:12]

    def build(self) -> nn.Module:
        return plain_copy(self._taken.model, with_weights=True)

    def batches(self) -> Iterator[Batch]:
        for number, step in enumerate(self._taken.steps):
            yield [
                {"step": number, "tape": tape, "tensors": [each.value for each in tape.batch], "factor": 1.0}
                for tape in step.tapes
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
                found.append([micro_batch | {"tensors": tensors, "factor": float(factor)}])
        return found

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        setting, resting = self._taken.setting, set(self._step_of(batch).resting)
        for name in self._ever_resting:
            model.get_submodule(name).training = name not in resting
        losses = [each["tape"].loss(model, setting, each["tensors"]) * each["factor"] for each in batch]
        return torch.stack(losses).sum()

    def optimizer(self, params: list[Tensor], model: nn.Module) -> list[Optimizer]:
        made, weights, peaks = [], dict(model.named_parameters()), iter(self._peaks)
        for settings in self._taken.optimizers:
            groups = [
                {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
                | {"params": [weights[name] for name in group["params"]], "lr": rate}
                for group, rate in zip(settings.groups, peaks, strict=False)
            ]
            defaults = {key: value for key, value in settings.defaults.items() if key not in _NOT_SETTINGS}
            made.append(settings.kind(groups, **defaults))
        return made

    def _step_of(self, batch: Batch) -> TakenStep:
        return self._taken.steps[batch[0]["step"]]

    def turn(self, batch: Batch) -> int:
        return self._step_of(batch).turn

    def clips(self, batch: Batch) -> list[Clip]:
        return self._step_of(batch).clips

    def clip_norm(self) -> float | None:
        return next(
            (clip.limit for step in self._taken.steps for clip in step.clips if not clip.by_value), None
        )

    def lr_factors(self, update: int) -> list[float]:
        groups = self._taken.steps[update % len(self._taken.steps)].groups
        return [each["lr"] / peak if peak else 1.0 for each, peak in zip(groups, self._peaks, strict=False)]

    def scheduled(self, update: int) -> list[dict[str, Any]]:
        """Each group's other numbers that change in the run, as momentum does in one cycle."""
        steps = self._taken.steps
        return [
            {key: value for key, value in group.items() if key in self._changing}
            for group in steps[update % len(steps)].groups
        ]

    @cached_property
    def _changing(self) -> set[str]:
        steps = self._taken.steps
        pairs = (pair for step in steps for pair in zip(steps[0].groups, step.groups, strict=False))
        return {key for first, later in pairs for key in first if first[key] != later.get(key)} - {"lr"}

    def data_source(self) -> str:
        return f"the first {len(self._taken.steps):,} steps of {self._name}"

    def notes(self) -> list[str]:
        taken = self._taken
        kinds = " and ".join(each.kind.__name__ for each in taken.optimizers)
        optimizer = f"{kinds}{' in turns,' if any(self.turns) else ''} at up to {max(self._peaks):.3g}"
        clipping = f", clipped at {limit:g}" if (limit := self.clip_norm()) else ""
        micro_batches = f" of {count} micro-batches" if (count := len(taken.steps[0].tapes)) > 1 else ""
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


def _changes_nothing(spec: Spec) -> bool:
    """Whether a trial trains as the script does, in fp32."""
    steering = ("schedule", "warmup_steps", "eps", "weight_decay", "clip_norm", "init_from", "optimizer")
    is_steered = spec.force_lr or any(getattr(spec.train, key) != getattr(Train, key) for key in steering)
    is_plain = not (spec.is_wrapped or spec.train.compile or spec.frozen_dtype or spec.data.get("skip"))
    return spec.precision == "fp32" and is_plain and not is_steered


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
