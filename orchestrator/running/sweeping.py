"""Runs a sweep into its folder, or resumes it there."""

import uuid
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from ..config.identity import identified, input_paths, with_digests
from ..definitions import Sweep
from ..errors import InputError
from ..judging.results import Results
from ..recipes import catalog
from ..reports.saving import save_report
from ..reports.wording import command_line, counted
from ..scheduling.executor import Executor
from ..scheduling.here import Here
from ..store import Store
from ..workers.schema.vocabulary import Status
from . import inspection, prediction, searching
from .console import say
from .lineage import note_unlisted, say_changes_on_the_hub
from .progress import Progress
from .training import Training, is_settled, is_stale


def run_sweep(sweep: Sweep, store: Store, executor: Executor, with_report: bool = True) -> Results:
    """Bad input raises before the folder is made or changed."""
    store.require_free()
    _refuse_a_watched_run(store)
    sweep = with_digests(sweep)  # before the survey, after which a Ray job's files may be missing
    machine, digests = executor.survey()
    sweep = identified(replace(sweep, digests=sweep.digests | digests), machine)
    if sweep.search == "cheapest" and machine.device == "cuda" and sweep.gpu is None:
        raise InputError("On GPUs, search=cheapest needs their name to predict times for, as in gpu=h100.")
    inspection.set_aside_other_runs([], sweep.trials, store)
    missing = [trial for trial in sweep.trials if not is_settled(store.measurements(trial.id))]
    for ranks in {trial.spec.world_size for trial in missing}:
        executor.require_room(ranks)
    if missing or any(catalog.is_script(trial.spec.recipe) for trial in sweep.trials):
        found = inspection.look(sweep.trials, executor)
        inspection.say_notes(found)
        inspection.set_aside_other_runs(found, sweep.trials, store)
    with store.locked():
        earlier = store.earlier_sweep()
        sweep = prediction.with_predictions(_continuing(sweep, earlier), earlier, executor)
        if earlier:
            note_unlisted(earlier, sweep, store)
            say_changes_on_the_hub(earlier, sweep)
        store.save_sweep(sweep)
        return _train(sweep, store, executor, with_report)


def look_before_sending(sweep: Sweep) -> None:
    """Refuses bad input without troubling a cluster, where this machine has all that the recipes need."""
    if is_all_here(sweep):
        with Here(sweep, device="cpu") as here:
            inspection.look(sweep.trials, here)


def is_all_here(sweep: Sweep) -> bool:
    paths = {path for trial in sweep.trials for path in input_paths(trial.spec).values()}
    return not sweep.pip and all(Path(path).exists() for path in paths)


def _refuse_a_watched_run(store: Store) -> None:
    earlier = store.earlier_sweep()
    measured = store.measurements(earlier.trials[0].id) if earlier and earlier.trials else None
    if measured and measured.watched:
        raise InputError(f"--out {store.folder} holds a watched run. Name a new or empty folder.")


def _continuing(sweep: Sweep, earlier: Sweep | None) -> Sweep:
    known = earlier or sweep
    created = known.created or datetime.now(UTC).isoformat(timespec="seconds")
    return replace(sweep, id=known.id or uuid.uuid4().hex[:12], created=created)


def _train(sweep: Sweep, store: Store, executor: Executor, with_report: bool) -> Results:
    searches = sweep.search == "cheapest"
    progress = Progress(counting=not searches)
    training = Training(sweep, store, executor, progress)
    _say_what_is_stale(sweep, store)
    busy = training.add(searching.known_already(sweep, store) if searches else sweep.trials)
    stored = f", {progress.done} already done" if progress.done else ""
    device = (
        sweep.machine.accelerator or "GPUs" if sweep.machine.device == "cuda" else "CPUs, emulating a GPU"
    )
    at_most = "At most " if searches else ""
    say(f"{at_most}{counted(len(sweep.trials), 'trial')} on {device}{stored}; results go to {store.folder}")
    if busy:
        executor.start()
    if sweep.wandb.mode != "disabled":
        from ..tracking.live import LiveTracker

        training.tracker = LiveTracker(sweep, store)
    try:
        by_id = {trial.id: trial for trial in sweep.trials}
        try:
            if searches:
                by_id |= {trial.id: trial for trial in searching.search(sweep, store, training)}
            else:
                training.run()
        finally:
            if (trials := list((by_id | training.trials).values())) != sweep.trials or store.unsaved:
                sweep = replace(sweep, trials=trials)
                store.save_sweep(sweep)
        results = Results(store, sweep)
        _say_if_cards_differ(results)
        if with_report:
            save_report(results)
        executor.close()
        if training.tracker:
            for line in training.tracker.close(results):
                say(line)
    except BaseException:
        if training.tracker:
            training.tracker.abandon()
        raise
    return results


def _say_what_is_stale(sweep: Sweep, store: Store) -> None:
    results = [store.measurements(trial.id) for trial in sweep.trials]
    if stale := [
        result for result in results if result and is_stale(result) and result.status != Status.ERROR
    ]:
        trials = counted(len(stale), "trial")
        say(f"Measuring again {trials} that another version of Orchestrate measured, or on other data")
    fixes = [store.fix(trial.id) for trial in sweep.trials if is_stale(store.measurements(trial.id))]
    if any(fix and is_stale(fix) for fix in fixes):
        say(f"To prove their fixes again: {command_line(['orchestrate', 'fix', str(store.folder)])}")


def _say_if_cards_differ(results: Results) -> None:
    cards = sorted({result.measured.hardware for result in results.finished} - {""})
    if len(cards) > 1:
        say(f"Trials ran on {' and '.join(cards)}, so their memory and times may not compare.")
