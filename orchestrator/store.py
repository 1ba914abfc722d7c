"""The sweep folder. Only the driver writes to it, and each file appears whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import redaction
from .definitions import Fix, Sweep, Trial
from .errors import InputError
from .workers.schema import serial
from .workers.schema.records import Measurements, Watched
from .workers.schema.vocabulary import Ended

FORMAT = 1
PLAN_FORMAT = 1
INDEX = "sweep.json"
_LINEAGES = "lineages.json"
LOCK = ".orchestrate.lock"
_FEW_TRIALS = 100
_DAMAGED = (ValueError, KeyError, TypeError, AttributeError)


def write_atomically(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def learn_secrets(sweep: Sweep) -> None:
    redaction.learn([sweep.pip, *_given(sweep)])


def without_secrets(sweep: Sweep) -> Sweep:
    learn_secrets(sweep)
    # A walk through thousands of trials is slow, and nearly always in vain.
    shows_one = redaction.is_mentioned_in(repr([sweep.pip, sweep.directory, sweep.wandb, *_given(sweep)]))
    return redaction.hidden(sweep) if shows_one or len(sweep.trials) < _FEW_TRIALS else sweep


def _given(sweep: Sweep) -> list[Any]:
    """The values that the user is free to choose, each set of them once."""
    specs = (trial.spec for trial in sweep.trials)
    given = ([[spec.recipe], spec.script_args, spec.model, spec.data, spec.train_extra] for spec in specs)
    return list({repr(values): values for values in given}.values())


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.unsaved: dict[Path, str] = {}  # files that could not be written, and why
        self._cache: dict[tuple[str, int], Measurements | None] = {}

    def require_usable(self) -> None:
        """A new or empty folder, or one of ours."""
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"--out {self.folder} is a file. Name a folder.")
        if (self.folder / LOCK).exists() or not any(self.folder.glob("*")):
            return
        try:
            self.sweep()
        except InputError:
            raise InputError(
                f"--out {self.folder} holds other files and no sweep. Name a new or empty folder."
            ) from None

    def require_free(self) -> None:
        """Refuses a folder in use now, and not after the checks of the input."""
        self.require_usable()
        if self.folder.exists():
            with self.locked():
                pass

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock with its process, so a killed sweep leaves none behind."""
        import fcntl

        self.require_usable()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = (self.folder / LOCK).open("a")
        except OSError as error:
            raise InputError(f"Cannot write to {self.folder}: {error.strerror}.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"Another sweep is using {self.folder}. Wait for it, or change --out."
                ) from None
            except OSError:  # a file system without locks
                pass
            yield

    def sweep(self) -> Sweep:
        path = self.folder / INDEX
        try:
            return self._stored_sweep()
        except OSError:
            raise InputError(f"{self.folder} is not a sweep folder: it has no readable {INDEX}.") from None
        except _DAMAGED:
            raise InputError(
                f"{path} is damaged. Run the sweep again with the same --out to rebuild it."
            ) from None

    def earlier_sweep(self) -> Sweep | None:
        with suppress(OSError, *_DAMAGED):
            return self._stored_sweep()
        return None

    def _stored_sweep(self) -> Sweep:
        sweep = without_secrets(serial.parse(Sweep, self._read(self.folder / INDEX, verbatim=True)["sweep"]))
        return self._with_every_process(sweep) if sweep.trials and sweep.trials[0].watched else sweep

    def _with_every_process(self, sweep: Sweep) -> Sweep:
        """A watched script's processes each store a trial of their own. Those with a fault come first."""
        trials = {trial.id: trial for trial in sweep.trials}
        for path in sorted(self.folder.glob("trials/*.json")):
            with suppress(OSError, *_DAMAGED):
                trials.setdefault(path.stem, replace(serial.parse(Trial, self._read(path)), watched=True))
        runs = {trial_id: run for trial_id in trials if (run := self.measurements(trial_id))}
        seen = [trial_id for trial_id, run in runs.items() if run.step_count or run.fault]
        seen.sort(key=lambda trial_id: (runs[trial_id].fault is None, -runs[trial_id].step_count))
        return replace(sweep, trials=[trials[trial_id] for trial_id in seen] or sweep.trials)

    def _note_how_it_ended(self, watched: Watched) -> None:
        if watched.ended:
            watched.how = watched.how or Ended.FINISHED
        else:
            watched.how = Ended.RUNNING if self._is_in_use() else Ended.LOST

    def _is_in_use(self) -> bool:
        import fcntl

        try:
            with (self.folder / LOCK).open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:  # it is locked, or else its file system has no locks to tell by
            return not isinstance(error, FileNotFoundError)
        return False

    def save_sweep(self, sweep: Sweep) -> None:
        learn_secrets(sweep)
        self._write(self.folder / INDEX, {"sweep": sweep})

    def lineages(self) -> dict[str, list[str]]:
        with suppress(OSError, *_DAMAGED):
            return {key: list(ids) for key, ids in self._read(self.folder / _LINEAGES)["ids"].items()}
        return {}

    def save_lineages(self, ids: dict[str, list[str]]) -> None:
        self._write(self.folder / _LINEAGES, {"ids": ids})

    def path(self, trial_id: str, replica: int = 0) -> Path:
        return self.folder / (f"noise/{trial_id}-{replica}.json" if replica else f"trials/{trial_id}.json")

    def measurements(self, trial_id: str | None, replica: int = 0) -> Measurements | None:
        """None where the trial has not finished, or its file is damaged."""
        if trial_id is None:
            return None
        key = (trial_id, replica)
        if key not in self._cache:
            try:
                stored = self._read(self.path(*key))
                whole = stored["id"] == trial_id and "status" in stored["measured"]
                self._cache[key] = run = serial.parse(Measurements, stored["measured"]) if whole else None
                if run and run.watched:
                    self._note_how_it_ended(run.watched)
            except (OSError, *_DAMAGED):
                self._cache[key] = None
        return self._cache[key]

    def replicas(self, trial_id: str | None) -> list[Measurements]:
        found: list[Measurements] = []
        while measured := self.measurements(trial_id, len(found) + 1):
            found.append(measured)
        return found

    def save(self, trial: Trial, measured: Measurements) -> None:
        path = self.path(trial.id, trial.spec.replica)
        self.hold(trial, measured)
        labels = {"id": trial.id, "recipe": trial.recipe, "wrap": trial.wrap, "settings": trial.settings}
        self._write(path, labels | {"spec": trial.spec, "measured": measured})

    def hold(self, trial: Trial, measured: Measurements) -> None:
        """Takes the result for this command alone, and leaves the stored one as it is."""
        self._cache[trial.id, trial.spec.replica] = redaction.hidden(measured)

    def keep_recipe(self, recipe: Path) -> Path:
        """Takes a recipe with the files beside it, in place of the last one, and returns its new path."""
        kept = self.folder / "recipe"
        with self.locked():
            shutil.rmtree(kept, ignore_errors=True)
            try:
                shutil.copytree(recipe.parent, kept)
            except OSError as error:
                raise InputError(f"Cannot write to {kept}: {error}.") from None
        return kept / recipe.name

    def fix(self, trial_id: str) -> Fix | None:
        with suppress(OSError, *_DAMAGED):
            return serial.parse(Fix, self._read(self.folder / "fixes" / f"{trial_id}.json")["fix"])
        return None

    def save_fix(self, trial_id: str, fix: Fix) -> None:
        self._write(self.folder / "fixes" / f"{trial_id}.json", {"fix": fix})

    def save_text(self, name: str, text: str) -> None:
        """A full disk costs this one file; `unsaved` says which."""
        path = self.folder / name
        try:
            write_atomically(path, text)
            self.unsaved.pop(path, None)
        except OSError as error:
            self.unsaved[path] = error.strerror or str(error)

    def _write(self, path: Path, content: dict[str, Any]) -> None:
        text = serial.dumps({"format": FORMAT} | redaction.hidden(content))
        self.save_text(str(path.relative_to(self.folder)), text)

    def _read(self, path: Path, verbatim: bool = False) -> dict[str, Any]:
        """A folder of release 0.1 may hold secrets in clear."""
        text = path.read_bytes().decode()
        stored = json.loads(text)
        if not verbatim and redaction.is_mentioned_in(text):
            stored = redaction.hidden(stored)
        if stored["format"] > FORMAT:
            raise InputError(
                f"{path} has format {stored['format']}, from a newer orchestrate. Upgrade to read it."
            )
        return stored
