"""Runs trials with each rank in a fresh process, forked from a server that has only imported."""

import multiprocessing
import os
import signal
import socket
import traceback
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import yaml

from orchestrator.recipes.catalog import BUILT_IN
from orchestrator.workers.jobs.dispatch import run_job
from orchestrator.workers.schema.messages import Job, Planned, PlanRequest, Stepped, TrainRequest
from orchestrator.workers.schema.spec import Spec, Train, Wrap

CASES = Path(__file__).parents[3] / "shared" / "cases"
PATIENCE_SECONDS = 300
PRELOADED = [
    "pytest",
    "orchestrator.workers.jobs.dispatch",
    "orchestrator.workers.wrapping.fully_sharded",
    "orchestrator.workers.wrapping.fairscale_backend",
    "torch._dynamo",
    "torch.testing._internal.distributed.fake_pg",
    *(f"orchestrator.recipes.{name}" for name in BUILT_IN),
]
PRESETS = {
    file.stem: Wrap(**yaml.safe_load(file.read_text()))
    for file in (Path(__file__).parents[2] / "conf" / "wrap").glob("*.yaml")
}


def spec_of(recipe, precision="fp32", preset="none", *, wrap=(), train=(), **others):
    chosen = replace(PRESETS[preset], **dict(wrap))
    others.setdefault("world_size", 1 if chosen.shard == "none" else 2)
    return Spec(str(recipe), precision, chosen, train=Train(**{"steps": 3} | dict(train)), **others)


def _serve(function, job, environment, pipe):
    os.environ.update(environment)
    try:
        pipe.send((function(job), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


def run_ranks(function, job):
    """Rank 0's result of `function(job)`, or that of a rank which ended early. None if a rank was killed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    size = 1 if isinstance(job.request, PlanRequest) else job.spec.world_size
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        rendezvous = f"127.0.0.1:{probe.getsockname()[1]}" if size > 1 else None
    pipes, processes = [], []
    try:
        for rank in range(size):
            ours, theirs = context.Pipe(duplex=False)
            arguments = (function, replace(job, rank=rank, rendezvous=rendezvous), dict(os.environ), theirs)
            processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        results = {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = wait(waiting, PATIENCE_SECONDS)
            assert ready, "the ranks hang"
            for pipe in ready:
                try:
                    results[pipe], error = pipe.recv()
                except EOFError:
                    return None
                assert error is None, error
                if getattr(results[pipe], "traceback", ""):
                    return results[pipe]
        return results[pipes[0]]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _run_job(killed_after, job):
    def report(event):
        if isinstance(event, Stepped) and event.step == killed_after:
            os.kill(os.getpid(), signal.SIGKILL)

    return run_job(job, report)


def run_spec(spec, folder=None, killed_after=None):
    return run_ranks(partial(_run_job, killed_after), Job(spec, TrainRequest(folder and str(folder))))


def _predict(job):
    events = []
    reply = run_job(job, events.append)
    assert reply == Planned(), reply
    [predicted] = events
    return predicted.prediction


def plan_spec(spec, usable_bytes=None):
    request = PlanRequest([spec], usable_bytes, finds_largest_batch=usable_bytes is not None)
    return run_ranks(_predict, Job(spec, request))


@pytest.fixture
def make_spec():
    """`make_spec("clip", "bf16-mixed", "fsdp", train={"steps": 5}, wrap={"policy": "root"}, seed=1)`."""
    return spec_of


@pytest.fixture
def run_on_ranks():
    """`run_on_ranks(spec, folder=None)` trains on `spec.world_size` gloo ranks, and returns the Measurements.

    With `killed_after=n`, every rank gets SIGKILL after step n.
    """
    return run_spec


@pytest.fixture
def call_on_ranks():
    """`call_on_ranks(function, Job(spec))` calls a module-level function with each rank's job."""
    return run_ranks


@pytest.fixture
def plan_in_process():
    """`plan_in_process(spec, usable_bytes=None)` is the Prediction, made in a fresh process."""
    return plan_spec


@pytest.fixture
def shape():
    """`shape("Tied")` names that small recipe in shapes.py."""
    return lambda name: f"{Path(__file__).with_name('shapes.py')}:{name}"


@pytest.fixture
def faithful():
    """Asserts that a wrapped run finished, was checked against the unwrapped model, and matched it."""

    def check(measured):
        assert measured.status == "finished", measured.traceback or measured.reason or measured.fault
        assert measured.gradient_checks
        for found in measured.gradient_checks:
            assert found.wrap_fault is None
            assert found.wrap_error is not None
        return measured

    return check


@pytest.fixture
def case():
    """`case("painter")` is the path of that recipe among the models with known answers."""
    if not CASES.is_dir():
        pytest.skip("the models with known answers are not beside this checkout")
    return lambda name: str(CASES / f"{name}.py")
