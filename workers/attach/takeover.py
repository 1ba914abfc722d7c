"""Makes a recipe of a training script: runs it for some steps, and keeps its model, batches and optimizer."""

import builtins
import inspect
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import InputError
from ...recipes import catalog
from ..diagnosis import exceptions
from ..runtime import randomness, ranks
from ..runtime.tensors import size_in_bytes
from ..schema.spec import Spec
from .copies import plain_copy
from .interception import Interception
from .listener import Listener, Pass, Update
from .models import Roots
from .script_recipe import OptimizerSettings, ScriptRecipe, Taken
from .scripts import run_script
from .subject import is_sharded, precision_of
from .tape import Setting

_STEPS_WITHOUT_A_LIMIT, _MOST_BYTES = 1000, 2**30
_WEIGHT_FILES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pkl", ".tar")
_PLAIN_SGD_ERROR = 0.01  # by which an update by hand may differ from a multiple of the gradient


class _Ended(BaseException):
    """No Exception, so that a script cannot catch it by accident."""


def take_over(spec: Spec) -> ScriptRecipe:
    """Raises InputError with the reason if the script cannot be made a recipe."""
    path = Path(catalog.split_object(spec.recipe)[0])
    wanted = (spec.train.step_limit or _STEPS_WITHOUT_A_LIMIT) + int(spec.data.get("skip") or 0)
    taker = _Taker(max(2, wanted))
    try:
        taken = taker.run(path, spec.script_args)
        recipe = ScriptRecipe(path.name, taken)
        recipe.verify(spec.world_size * spec.train.accumulate)
    except InputError as reason:
        raise InputError(
            f"{path.name} cannot be taken over: {reason}. "
            "Write it as a recipe, which `orchestrate init` starts, or run it under `orchestrate watch`."
        ) from None
    return recipe


class _Taker(Listener):
    def __init__(self, wanted: int) -> None:
        self._wanted, self._roots = wanted, Roots()
        self._interception = Interception(self, self._roots)
        self._taken: Taken | None = None
        self._optimizer: Optimizer | None = None
        self._refusal, self._bytes = "", 0
        self._passed_over_one = self._dropped_a_file = False
        self._by_hand: list[tuple[Tensor, Tensor, Tensor]] = []  # a weight, its value and its gradient

    def run(self, path: Path, arguments: list[str]) -> Taken:
        try:
            with self._contained():
                run_script(path, arguments)
        except _Ended:
            pass
        except (Exception, SystemExit) as error:
            ended_well = isinstance(error, SystemExit) and not error.code
            if not (ended_well or self._dropped_a_file or self._refusal):
                self._refusal = self._why_it_failed(error)
        if self._refusal:
            raise InputError(self._refusal)
        if self._taken is None:
            raise InputError("it ended, and no backward pass through an nn.Module was seen in its process")
        self._free_its_memory()
        return self._taken

    def _why_it_failed(self, error: BaseException) -> str:
        when = f"in step {len(self._taken.steps)}" if self._taken else "before its first step"
        if isinstance(error, SystemExit):
            return f"it exited with {error.code!r} {when}. Its own arguments go after `--`, or in script.args"
        if "env://" in str(error) or (isinstance(error, KeyError) and "RANK" in str(error)):
            return "it needs torchrun, whereas a trial starts its ranks itself"
        source = exceptions.raised_at(error, {}, "").source
        return f"it raised {exceptions.summary(error).rstrip('.')} ({source}) {when}"

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """The script must change neither this process, nor the user's checkpoints and W&B project."""
        threads, directory = torch.get_num_threads(), Path.cwd()
        with ExitStack() as stack:
            stack.enter_context(randomness.preserved())
            stack.enter_context(ranks.alone())
            stack.enter_context(patch.dict(os.environ, WANDB_MODE="disabled"))
            stack.enter_context(patch.object(torch, "compile", _uncompiled))
            stack.enter_context(patch.object(torch, "save", self._unless_training(torch.save, "f")))
            serialize = self._unless_training(safetensors.torch.serialize_file, "filename")
            stack.enter_context(patch.object(safetensors.torch, "serialize_file", serialize))
            stack.enter_context(patch.object(builtins, "open", self._opener(builtins.open)))
            stack.callback(torch.set_num_threads, threads)
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
            stack.callback(torch.set_anomaly_enabled, torch.is_anomaly_enabled())
            stack.callback(os.chdir, directory)
            stack.callback(self._interception.close)
            self._interception.install()
            yield

    def _unless_training(self, save: Any, keyword: str) -> Any:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            target = args[1] if len(args) > 1 else kwargs.get(keyword)
            if self._taken is None or not isinstance(target, str | os.PathLike):
                return save(*args, **kwargs)
            self._dropped_a_file = True

        return guarded

    def _opener(self, original: Any) -> Any:
        def guarded(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if self._taken is not None and "w" in mode and str(file).endswith(_WEIGHT_FILES):
                file, self._dropped_a_file = os.devnull, True
            return original(file, mode, *args, **kwargs)

        return guarded

    def _refuse(self, reason: str) -> None:
        self._refusal, self.stop_with = reason, _Ended()

    def gave_up(self, error: Exception) -> None:
        self._refuse(f"its step could not be followed ({exceptions.summary(error)})")

    def before_forward(self) -> None:
        if self._by_hand and self._taken:
            self._measure_the_update_by_hand(self._taken)

    def before_update(self, update: Update) -> None:
        if not all(each.tape.complete for each in update.passes) and not self._passed_over_one:
            self._passed_over_one = True  # the recorder may have begun too late, and has learnt from it
            return
        if reason := self._why_not(update):
            return self._refuse(reason)
        if self._taken is None:
            self._optimizer, self._taken = update.optimizer, self._first(update)
        taken = self._taken
        taken.steps.append([each.tape for each in update.passes])
        if update.optimizer is not None:
            taken.rates.append([float(group["lr"] or 0.0) for group in update.optimizer.param_groups])
        elif len(taken.steps) == 1:
            trained = [weight for weight in update.parameters if weight.grad is not None]
            self._by_hand = [(w, w.detach().clone(), w.grad.clone()) for w in trained]  # type: ignore[union-attr]
        self._bytes += sum(_keep_on_the_host(each) for each in update.passes)
        if len(taken.steps) >= self._wanted or self._bytes > _MOST_BYTES:
            self.stop_with = _Ended()

    def abandoned(self, passes: list[Pass]) -> None:
        """Such a batch is the very one that a trial should meet."""
        if self._taken and all(each.tape.complete for each in passes):
            self._taken.steps.append([each.tape for each in passes])
            self._bytes += sum(_keep_on_the_host(each) for each in passes)
            if len(self._taken.steps) >= self._wanted:
                self.stop_with = _Ended()

    def _why_not(self, update: Update) -> str | None:
        if not update.passes or not self._roots.parameters():
            return "its optimizer stepped with no backward pass through an nn.Module before it"
        if self._taken and update.optimizer is not self._optimizer:
            return "it steps several optimizers, and a trial has one"
        if isinstance(update.optimizer, torch.optim.LBFGS):
            return "its optimizer runs the model again inside each step"
        if not all(each.tape.complete for each in update.passes):
            return "a part of its loss comes by a way that cannot be recorded, such as a hook"
        weights = set(self._roots.parameters().values())
        if any(map(is_sharded, weights)):
            return "it shards its model, whereas a trial wraps a plain one"
        if any(weight not in weights and weight.grad is not None for weight in update.parameters):
            return "its optimizer trains a tensor that is in no module which it calls"
        if self._taken and any(
            m not in self._taken.setting.names for p in update.passes for m in p.tape.modules
        ):
            return f"it calls another model from step {len(self._taken.steps)} on"
        return None

    def _first(self, update: Update) -> Taken:
        habits, names = self._interception.recorder.habits, dict(self._roots.names)
        weights = {weight: name for name, weight in self._roots.parameters().items()}
        half = precision_of(self._roots, habits)[1]
        setting = Setting(
            names, weights, half, habits.autocast is not None, habits.inner_autocast, faithful=False
        )
        groups = update.optimizer.param_groups if update.optimizer else [{"params": update.parameters}]
        named = [
            group | {"params": [weights[p] for p in group["params"] if p in weights]} for group in groups
        ]
        kind = type(update.optimizer) if update.optimizer else torch.optim.SGD
        accepted = inspect.signature(kind).parameters
        defaults = update.optimizer.defaults if update.optimizer else {}
        return Taken(
            plain_copy(self._roots.model, with_weights=True),
            setting,
            OptimizerSettings(
                kind, named, {key: value for key, value in defaults.items() if key in accepted}
            ),
            first_loss=float(update.passes[0].loss),
            clip_norm=update.clipping.limit if update.clipping else None,
        )

    def _measure_the_update_by_hand(self, taken: Taken) -> None:
        """Such as `p -= lr * p.grad`, which is SGD."""
        moved = torch.cat(
            [(before - weight.detach()).flatten() for weight, before, _ in self._by_hand]
        ).double()
        gradient = torch.cat([gradient.to_dense().flatten() for _, _, gradient in self._by_hand]).double()
        self._by_hand = []
        rate = float(moved @ gradient / (gradient @ gradient))
        if not (rate > 0 and (moved - rate * gradient).norm() <= _PLAIN_SGD_ERROR * moved.norm()):
            return self._refuse("it has no torch optimizer, and its own update is not plain SGD")
        if clipping := self._interception.clipping:
            taken.clip_norm = clipping.limit
            rate /= min(1.0, clipping.limit / (float(clipping.norm) + 1e-6))
        taken.rates.append([rate])

    def _free_its_memory(self) -> None:
        """The tapes know the script's modules, whose weights would count towards a GPU's peak."""
        for weight in self._roots.parameters().values():
            weight.grad, weight.data = None, weight.new_empty(0)
        if self._optimizer is not None:
            self._optimizer.state.clear()


def _keep_on_the_host(micro_batch: Pass) -> int:
    for constant in micro_batch.tape.batch:
        constant.value = constant.value.cpu()
    return size_in_bytes([constant.value for constant in micro_batch.tape.batch])


def _uncompiled(model: nn.Module | None = None, **options: Any) -> Any:
    return _uncompiled if model is None else model
