import os
import signal
import subprocess
import sys
import time

import psutil

from orchestrator.judging.results import Results
from orchestrator.tracking import live
from orchestrator.tracking.live import LiveTracker
from orchestrator.workers.schema.messages import Stepped, Validated
from orchestrator.workers.schema.records import Step
from tests.orchestrator.tracking.offline_files import offline_runs
from tests.orchestrator.tracking.stand_in import RateLimit
from tests.orchestrator.tracking.sweeps import stored, trained, trial

TWIN, HALF = trial(), trial("bf16-mixed")
DRIVER = """
import sys, time
from pathlib import Path
from orchestrator.store import Store
from orchestrator.tracking.live import LiveTracker

store = Store(Path(sys.argv[1]))
with store.locked():
    LiveTracker(store.sweep(), store).started(store.sweep().trials[0])
    time.sleep(120)
"""


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def send(tracker, one, measured, steps):
    for step in steps:
        record = Step(measured.losses[step], measured.grad_norms[step], 1024.0, 1e-3, True, 0.01)
        tracker.event(one, Stepped(step, record))


def with_wandb_core(parent):
    """The publishing process and its own children, once wandb has started one."""
    for child in parent.children():
        if child.status() != psutil.STATUS_ZOMBIE and "orchestrator.tracking" in child.cmdline():
            return child.children() and [child, *child.children(recursive=True)]
    return []


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_curves_arrive_during_a_trial_and_once_only_through_a_retry_and_a_resume(
    tmp_path, server, monkeypatch
):
    monkeypatch.setenv("WANDB__FILE_STREAM_TRANSMIT_INTERVAL", "1")
    store, measured = stored(tmp_path, [(TWIN, None), (HALF, None)], "online"), trained()
    tracker = LiveTracker(store.sweep(), store)
    tracker.started(HALF)
    tracker.event(HALF, Validated(0, {"loss": 5.5}))
    send(tracker, HALF, measured, range(4))
    run = eventually(lambda: server.runs.get(f"5eed1234-{HALF.id}"))
    eventually(lambda: len(run.lines) == 4)
    assert run.history[0]["validation/loss"] == 5.5 and run.exit_code is None
    tracker.abandon()

    tracker = LiveTracker(store.sweep(), store)
    for steps in (range(3, 6), range(7), range(9, 12)):  # from a checkpoint, the start, a later checkpoint
        tracker.started(HALF)
        send(tracker, HALF, measured, steps)
        eventually(lambda: len(run.lines) >= 6)
    store.save(HALF, measured)
    tracker.finished(HALF)
    tracker.started(TWIN)
    store.save(TWIN, measured)
    tracker.finished(TWIN)
    eventually(lambda: run.exit_code == 0)
    assert run.summary["verdict"] == "stable"
    assert "2 runs" in tracker.close(Results(store))[0]
    assert len(server.runs) == 3 and len(server.views) == 1
    for curve in ("loss", "twin/loss"):
        assert [(row["step"], row[curve]) for row in run.history if curve in row] == [
            *enumerate(measured.losses)
        ]


def test_offline_a_retried_trial_has_one_run_with_the_stored_steps(tmp_path):
    store, measured = stored(tmp_path, [(TWIN, None)], "offline"), trained()
    tracker = LiveTracker(store.sweep(), store)
    for attempt, steps in ((trained(offset=9.0), range(5)), (measured, range(12))):
        tracker.started(TWIN)
        send(tracker, TWIN, attempt, steps)
    store.save(TWIN, measured)
    tracker.finished(TWIN)
    assert "wandb.mode=online" in tracker.close(Results(store))[1]
    (run,) = [run for run in offline_runs(tmp_path) if "trial" in run.config]
    assert [row["loss"] for row in run.history if "loss" in row] == measured.losses


def test_a_server_that_never_answers_holds_up_nothing(tmp_path, server, monkeypatch):
    monkeypatch.setattr(live, "_MOST_SILENCE", 0.5)
    monkeypatch.setenv("WANDB_HTTP_TIMEOUT", "3600")
    server.trouble = {"graphql": "hang"}
    store, measured = stored(tmp_path, [(TWIN, trained())], "online"), trained(20_000)
    tracker = LiveTracker(store.sweep(), store)
    tracker.started(TWIN)
    send(tracker, TWIN, measured, range(20_000))  # far more than a pipe holds
    tracker.finished(TWIN)
    publisher = psutil.Process(tracker._child.pid)
    processes = [publisher, *eventually(lambda: publisher.children(recursive=True))]
    assert "Timed out" in tracker.close(Results(store))[0]
    eventually(lambda: all(map(gone, processes)))


def test_a_run_that_a_rate_limit_kept_from_opening_arrives_at_the_end(tmp_path, server, monkeypatch):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "4")
    server.limit = RateLimit(TWIN.id, 4)
    store = stored(tmp_path, [(TWIN, trained())], "online")
    tracker = LiveTracker(store.sweep(), store)
    tracker.started(TWIN)
    assert "1 run and a summary" in tracker.close(Results(store))[0]
    assert server.runs[f"5eed1234-{TWIN.id}"].summary["verdict"] == "stable"


def test_a_crash_of_the_publishing_process_is_only_reported(tmp_path):
    store = stored(tmp_path, [(TWIN, trained())], "offline")
    tracker = LiveTracker(store.sweep(), store)
    os.kill(tracker._child.pid, signal.SIGKILL)
    tracker.started(TWIN)
    tracker.finished(TWIN)
    assert "ended early" in tracker.close(Results(store))[0]


def test_a_killed_driver_leaves_no_process_and_no_lock(tmp_path):
    store = stored(tmp_path, [(TWIN, None)], "offline")
    with subprocess.Popen([sys.executable, "-c", DRIVER, tmp_path]) as driver:
        try:
            processes = eventually(lambda: with_wandb_core(psutil.Process(driver.pid)))
            assert not [file for p in processes for file in p.open_files() if file.path.endswith(".lock")]
        finally:
            driver.kill()
    with store.locked():
        eventually(lambda: all(map(gone, processes)))
