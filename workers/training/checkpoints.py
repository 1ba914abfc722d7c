"""Saves and resumes a long trial. Each rank keeps its own shard in its own file."""

import copy
import functools
import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...errors import InputError
from ..runtime import randomness
from ..runtime.module_state import LocalState, read_state, write_state
from ..runtime.tensors import local, map_tensors
from ..schema import checkpoint_files
from .core import Trainer
from .history import HistoryFile
from .optimizers import step_count

FORMAT = 2  # 1 held the measurements itself


def require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            pass
    except OSError as error:
        raise InputError(f"Checkpoints cannot be written to {folder}: {error.strerror}.") from None


class Checkpoints:
    def __init__(self, trainer: Trainer, folder: Path) -> None:
        require_writable(folder)
        self._trainer, self._folder = trainer, folder
        self._modules = trainer.modules
        self._history = HistoryFile(checkpoint_files.history_of(folder, trainer.ranks.rank))
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._asked = self._written = self._whole = 0
        self.failure: str | None = None

    def _path(self, step: int) -> Path:
        return checkpoint_files.path_of(self._folder, step, self._trainer.ranks.rank)

    def _stored(self) -> list[int]:
        return checkpoint_files.steps_in(self._folder, self._trainer.ranks.rank)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]

    def save(self, step: int, progress: dict[str, Any]) -> None:
        """Copies the state to the host here, and writes it on another thread. Every rank must call this."""
        trainer = self._trainer
        self.wait()
        # Older files go only once every rank has a later one, so that one step is always whole.
        if not trainer.ranks.any(self._written != self._asked):
            self._whole = self._written
        self._asked = step
        first, *others = (
            {name: optimizer.state.get(target, {}) for name, target in trainer.updated.items()}
            for optimizer in trainer.optimizers
        )
        state = {
            "format": FORMAT,
            "parameters": trainer.parallel.parameters,
            "masters": {n: t for n, t in trainer.updated.items() if t is not trainer.parallel.parameters[n]},
            "optimizer": first,
            "other_optimizers": others,
            "groups": [{k: v for k, v in group.items() if k != "params"} for group in self._groups()],
            "local": vars(read_state(self._modules, trainer.ranks.device)),
            "counters": (trainer.updates, trainer.scaler.scale, trainer.scaler.clean_steps),
            "repairs": trainer.parallel.repairs.noted,
        }
        copied = map_tensors(lambda tensor: local(tensor.detach()).to("cpu", copy=True), state)
        self._writing = self._writer.submit(self._write, step, copied, copy.deepcopy(progress))

    def _write(self, step: int, state: dict[str, Any], progress: dict[str, Any]) -> None:
        partial = self._path(step).with_suffix(".partial")
        try:
            state["history"] = self._history.add(progress)
            with partial.open("wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self._path(step))
        except (OSError, RuntimeError) as error:  # a full disk must not cost the run
            partial.unlink(missing_ok=True)
            self.failure = f"The checkpoint of step {step} could not be written: {error}"
            return
        self._written = step
        for old in set(self._stored()) - {step, self._whole}:
            self._path(old).unlink(missing_ok=True)

    def wait(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def resume(self) -> dict[str, Any] | None:
        """Restores the newest step that every rank can read. Returns what `save` was given as progress."""
        ranks = self._trainer.ranks
        for step in sorted(set.intersection(*map(set, ranks.gather(self._stored()))), reverse=True):
            try:
                state = torch.load(self._path(step), weights_only=True)
                if "history" in state:
                    state["progress"] = self._history.read(state["history"])
            except Exception:
                state = None
            if ranks.any(state is None or state.get("format", 1) > FORMAT) or state is None:
                self._set_aside([step], f"The checkpoint of step {step} could not be read.")
                continue
            self._resplit(state)
            if ranks.any(not self._fits(state)):
                self._set_aside(
                    self._stored(),
                    f"The checkpoint of step {step} holds another model or optimizer than the recipe now "
                    "builds, so the run started afresh.",
                )
                return None
            self._restore(state)
            self._asked = self._written = step
            if "history" in state:
                self._history.continue_from(state["history"], copy.deepcopy(state["progress"]))
            return state["progress"]
        return None

    def _set_aside(self, steps: Iterable[int], why: str) -> None:
        """Or the next save would delete them."""
        aside = self._path(0).parent / "set-aside"
        self._trainer.parallel.warnings.append(f"{why} It is kept in {aside}.")
        with suppress(OSError):
            aside.mkdir(exist_ok=True)
            for path in map(self._path, steps):
                path.replace(aside / f"{path.stat().st_mtime_ns}-{path.name}")

    def _resplit(self, state: dict[str, Any]) -> None:
        """Up to release 0.2, FSDP2 split every weight on its first dimension."""
        parallel = self._trainer.parallel
        tables = [
            state["parameters"],
            state["masters"],
            state["optimizer"],
            *state.get("other_optimizers", []),
        ]
        for table in tables:
            for name in parallel.parameters:
                if name in table:
                    table[name] = map_tensors(functools.partial(parallel.resplit, name), table[name])

    def _fits(self, state: dict[str, Any]) -> bool:
        def outline(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
            return {name: local(tensor).shape for name, tensor in tensors.items()}

        trainer = self._trainer
        stateful = {module for module, _ in (*state["local"]["buffers"], *state["local"]["attributes"])}
        return (
            outline(state["parameters"]) == outline(trainer.parallel.parameters)
            and state["optimizer"].keys() == trainer.updated.keys()
            and len(state["groups"]) == len(self._groups())
            and stateful <= self._modules.keys()
        )

    @torch.no_grad()
    def _restore(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        for tensors, key in ((trainer.parallel.parameters, "parameters"), (trainer.updated, "masters")):
            for name, saved in state[key].items():
                local(tensors[name]).copy_(saved)
        stored = [state["optimizer"], *state.get("other_optimizers", [])]
        for optimizer, states in zip(trainer.optimizers, stored, strict=True):
            for name, saved in states.items():
                if saved:
                    optimizer.state[trainer.updated[name]] = _placed(saved, optimizer, trainer.updated[name])
        trainer.updates, trainer.scaler.scale, trainer.scaler.clean_steps = state["counters"]
        trainer.schedule.catch_up(trainer.updates)
        for group, saved in zip(self._groups(), state["groups"], strict=True):
            group.update(saved)
        for kind, name in state.get("repairs", {}).items():
            trainer.parallel.repairs.note(kind, name)
        write_state(self._modules, LocalState(**state["local"]), trainer.ranks.device)
        randomness.restore(state["local"]["random"])


def _placed(saved: dict[str, Any], optimizer: Optimizer, parameter: Tensor) -> dict[str, Any]:
    """One parameter's optimizer state, back on its device and in its shards."""
    tensors = {key: value for key, value in saved.items() if isinstance(value, Tensor)}
    return saved | {
        key: step_count(value, optimizer, parameter) if key == "step" else _laid_out_like(parameter, value)
        for key, value in tensors.items()
    }


def _laid_out_like(parameter: Tensor, saved: Tensor) -> Tensor:
    if saved.shape != local(parameter).shape:
        return saved.to(parameter.device)
    restored = torch.empty_like(parameter, dtype=saved.dtype)
    local(restored).copy_(saved)
    return restored
