"""Runs and opens sweeps, for Python programs and for the commands. docs/python.md describes it."""

import atexit
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import temporary
from .definitions import Sweep
from .errors import InputError, MachineryError
from .judging.results import Results
from .reports import wording
from .reports.objects import Report
from .running.console import progress_on_stderr, say
from .running.folders import new_folder
from .running.sweeping import look_before_sending, run_sweep
from .scheduling.addresses import NO_RAY, chosen_address, executor_for, is_this_machine
from .store import Store

if TYPE_CHECKING:
    import torch

Folder = str | os.PathLike[str]


def check(
    model: "torch.nn.Module | Callable[[], torch.nn.Module]",
    batches: Iterable[Any] | Callable[[], Iterable[Any]],
    loss: "Callable[[Any, Any], torch.Tensor]",
    *,
    precision: str | Sequence[str] | None = None,
    steps: int | None = None,
    optimizer: "Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer] | None" = None,
    overrides: Sequence[str] = (),
    out: Folder | None = None,
    address: str | None = None,
    verbose: bool = False,
) -> Report:
    """Trains copies of a model in several precision modes, each in a process of its own, and judges them.

    Args:
        model: A module, which is left untouched, or a function that builds one.
        batches: An iterable, or a function that returns one. An iterator is read for as many as are needed.
        loss: Takes `(model, batch)`, and returns a scalar tensor.
        precision: The modes to try. By default fp32, bf16-mixed and fp16-mixed.
        steps: For each trial. By default 60.
        optimizer: Takes the trainable parameters, and returns their optimizer. By default AdamW.
        overrides: Any config keys, as on the command line: `["wrap=fsdp", "train.lr=3e-4"]`.
        out: Where results go. By default a temporary folder, which lasts until this process ends.
        address: As `--address`. By default this machine with no Ray, unless RAY_ADDRESS is set.
        verbose: Prints progress to stderr.

    Raises:
        OrchestrateError: For bad input, or if the machinery fails. A mode that breaks is a result.
    """
    from .config import frozen
    from .config.loading import load_check

    frozen.require_usable(model, batches, loss, optimizer)
    address, store = chosen_address(address, NO_RAY), Store(_folder(out) or _temporary_folder())
    store.require_free()
    settings: dict[str, Any] = {} if steps is None else {"train.steps": steps}
    if precision is not None:
        settings["precision"] = precision if isinstance(precision, str) else list(precision)
    name = type(model).__name__ if hasattr(model, "named_modules") else "model"

    def grid_for(recipe: Path) -> Sweep:
        grid = load_check(str(recipe.absolute()), _words(overrides), is_this_machine(address), settings)
        return replace(grid, trials=[replace(trial, recipe=name) for trial in grid.trials])

    with tempfile.TemporaryDirectory() as scratch:  # so that bad input leaves the folder as it was
        draft = Path(scratch, f"{name}.py")
        draft.touch()
        grid = grid_for(draft)
        if isinstance(batches, Iterator):
            batches = frozen.first_batches(batches, _batches_needed(grid))
        frozen.freeze(draft, model=model, batches=batches, loss=loss, optimizer=optimizer)
        recipe = store.keep_recipe(draft)
    return _run_for_caller(grid_for(recipe), store.folder, address, verbose)


def sweep(
    config: Folder,
    overrides: Sequence[str] = (),
    *,
    out: Folder | None = None,
    address: str | None = None,
    verbose: bool = False,
) -> Report:
    """Runs a config's grid, as `orchestrate sweep` does. The same `out` again resumes it.

    `out` is by default a new folder under `sweeps/`. The other arguments, and the errors, are `check`'s.
    """
    from .config.loading import load_sweep  # here, so that `run` and `load` need no Hydra

    address = chosen_address(address, NO_RAY)
    grid = load_sweep(os.fspath(config), _words(overrides), local=is_this_machine(address))
    return _run_for_caller(grid, _folder(out), address, verbose)


def load(folder: Folder) -> Report:
    """Judges what a sweep folder holds, even while its sweep runs. Raises OrchestrateError if it is none."""
    return Report(Results(Store(Path(folder).expanduser())))


def run(grid: Sweep, out: Path | None, address: str) -> Results:
    """Runs a loaded sweep into its folder. It is what the commands share with `check` and `sweep`."""
    store = Store(out or new_folder(grid.name))
    try:
        if not is_this_machine(address):
            store.require_free()
            look_before_sending(grid)
        with executor_for(grid, address) as executor:
            return run_sweep(grid, store, executor)
    except KeyboardInterrupt:
        if store.earlier_sweep():
            out_again = wording.command_line(["--out", str(store.folder)])
            say(f"Finished trials are kept. To resume, repeat the command with {out_again}")
        raise


def _run_for_caller(grid: Sweep, out: Path | None, address: str, verbose: bool) -> Report:
    with ExitStack() as stack:
        if verbose:
            stack.enter_context(progress_on_stderr())
        if address != NO_RAY:
            stack.enter_context(_undoing_ray())
        results = run(grid, out, address)
    for path, why in results.store.unsaved.items():
        raise MachineryError(f"{path} could not be written: {why}. Resuming will make it again.")
    for result in results.finished:
        if result.measured.bad_input:
            raise InputError(result.measured.reason)
    return Report(results)


@contextmanager
def _undoing_ray() -> Iterator[None]:
    """Ray takes its settings from the environment, and replaces the hook for uncaught errors."""
    with temporary.environment(), temporary.attribute(sys, "excepthook", sys.excepthook):
        yield


def _words(overrides: Sequence[str]) -> list[str]:
    if isinstance(overrides, str | dict) or not all(isinstance(word, str) for word in overrides):
        raise InputError(f'overrides must be a list such as ["train.lr=3e-4"], not {overrides!r}.')
    return list(overrides)


def _folder(out: Folder | None) -> Path | None:
    return None if out is None else Path(out).expanduser()


def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="orchestrate-check-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _batches_needed(grid: Sweep) -> int:
    counts = []
    for spec in (trial.spec for trial in grid.trials):
        if spec.train.step_limit is None:
            raise InputError("batches is an iterator, which may never end. Set steps, or pass a function.")
        counts.append(spec.train.step_limit + (spec.data.get("skip") or 0))
    return max(counts)
