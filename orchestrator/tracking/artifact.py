"""The files that go to W&B: measurements, and of the rest only what is asked for by name."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..definitions import Sweep, Trial
from ..judging.results import Results
from ..redaction import hidden
from ..reports.html import render
from ..store import Store


def artifact_files(results: Results, scratch: Path) -> dict[str, Path]:
    """By their name in the artifact. They are written afresh to `scratch`, so nothing else rides along."""
    store, copy, sweep = results.store, Store(scratch), results.sweep
    stored = store.earlier_sweep() or sweep  # without the overrides of this publication
    copy.save_sweep(_without_commands(replace(sweep, wandb=stored.wandb)))
    for trial in _without_commands(sweep).trials:
        for replica, measured in enumerate([store.measurements(trial.id), *store.replicas(trial.id)]):
            if measured:
                run = replace(trial, spec=replace(trial.spec, replica=replica))
                # A fingerprint of a weight that is one number, or all alike, is that number.
                copy.save(run, replace(measured, traceback="", files_read={}, marks=None))
        if fix := store.fix(trial.id):
            copy.save_fix(trial.id, fix)
            if fix.plan:
                _copy_text(store, copy, fix.plan)
    copy.save_text("report.html", render(results))
    for path, why in copy.unsaved.items():
        raise OSError(f"{path} could not be written: {why}")
    asked = {name: path for part in sweep.wandb.upload for name, path in _under(store.folder, part)}
    for name in [name for name in asked if name.endswith(".log")]:
        _copy_text(store, copy, name)
    return asked | dict(_under(scratch, ""))


def _without_commands(sweep: Sweep) -> Sweep:
    """A script's arguments may hold a secret under a name that does not say so."""

    def bare(trial: Trial) -> Trial:
        return replace(trial, spec=replace(trial.spec, script_args=[]))

    return replace(sweep, trials=list(map(bare, sweep.trials)), wandb=replace(sweep.wandb, upload=[]))


def _copy_text(store: Store, copy: Store, name: str) -> None:
    with suppress(FileNotFoundError):
        copy.save_text(name, hidden((store.folder / name).read_text(encoding="utf-8", errors="replace")))


def _under(folder: Path, part: str) -> Iterator[tuple[str, Path]]:
    for path in sorted((folder / part).rglob("[!.]*")):
        if path.is_file() and "__pycache__" not in path.parts:
            yield path.relative_to(folder).as_posix(), path
