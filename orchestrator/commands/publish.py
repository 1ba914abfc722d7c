"""`orchestrate publish DIR` sends a stored sweep to W&B, TensorBoard or MLflow."""

import argparse
import os
import sys
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from importlib import import_module

from ..config.loading import tracking_with
from ..definitions import Tracking
from ..errors import InputError
from ..judging.results import Results
from ..recipes.extras import require
from ..store import Store
from ..tracking.live import LiveTracker

_PATIENCE = 900.0  # seconds in which no run arrives; the client's own time-outs are all shorter


def run(arguments: argparse.Namespace) -> int:
    store = Store(arguments.folder)
    if arguments.to == "wandb":
        return _to_wandb(store, arguments.overrides)
    if arguments.overrides:
        raise InputError(
            f"{arguments.overrides[0]}: --to {arguments.to} takes no keys. See docs/trackers.md."
        )
    require(arguments.to, f"publish --to {arguments.to}")
    results = Results(store)  # before the lock, under which a watched run that was lost seems to be running
    with _locked(store):
        print(import_module(f"..tracking.to_{arguments.to}", __package__).publish(results))
    return 0


def _to_wandb(store: Store, overrides: list[str]) -> int:
    sweep = store.sweep()
    sweep = replace(sweep, wandb=_destination(sweep.wandb, overrides))
    with ExitStack() as lock:
        lock.enter_context(_locked(store))
        if any(trial.watched for trial in sweep.trials):
            lock.close()  # or a run that was lost would seem to be running. No one resumes such a folder
        outcome = LiveTracker(sweep, store).publish(sweep, _PATIENCE)
    lines = outcome.lines(store.folder, sweep.wandb)
    print(*lines, sep="\n", file=sys.stderr if outcome.problem else sys.stdout)
    return int(bool(outcome.problem))


def _locked(store: Store) -> AbstractContextManager[None]:
    return store.locked() if os.access(store.folder, os.W_OK) else nullcontext()


def _destination(stored: Tracking, overrides: list[str]) -> Tracking:
    if stored.mode == "disabled":
        stored = replace(stored, mode=os.environ.get("WANDB_MODE") or "online")
    tracking = tracking_with(stored, overrides)
    if tracking.mode not in ("online", "offline"):
        raise InputError(
            f'wandb.mode or WANDB_MODE is "{tracking.mode}". Pass wandb.mode=online or wandb.mode=offline.'
        )
    return tracking
