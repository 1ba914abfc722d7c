"""Watching never ends, hangs or changes a healthy run."""

import collections
import contextlib
import gc
import itertools
import os
import subprocess
import sys
import threading
import uuid
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import orchestrator
from orchestrator.workers.attach import kept_inputs, recorder
from orchestrator.workers.diagnosis.replay import Replayer
from orchestrator.workers.runtime import free_memory

HUNGRY = """
import hashlib, sys, torch
from torch import nn
width, rows, depth = map(int, sys.argv[1:])
class Net(nn.ModuleList):
    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x
torch.manual_seed(0)
model = Net(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
for step in range(3):
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(torch.randn(rows, width)).float().square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(hashlib.sha256(b"".join(w.detach().numpy().tobytes()[:4096] for w in model.parameters())).hexdigest())
"""


def states(trial):
    return {check.name: check.state for check in trial.checks}


def train(model, steps=12, rows=4):
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    for _ in range(steps):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(torch.randn(rows, 4)).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("wrap", [pytest.param("ddp", marks=pytest.mark.slow), "fsdp"])
def test_any_subset_of_the_ranks_may_be_watched(wrap, tmp_path):
    command = [sys.executable, Path(__file__).with_name("two_ranks.py"), tmp_path, wrap]
    printed = subprocess.check_output(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=300)
    assert sorted(collections.Counter(printed.splitlines()).values()) == [5, 5]
    for watched in ("0", "1", "01"):
        (trial,) = orchestrator.load(tmp_path / watched).trials
        assert (trial.verdict, trial.steps) == ("stable", 300)
        assert states(trial)["gradients"] == ("skipped" if wrap == "fsdp" and watched != "01" else "passed")


@pytest.fixture
def container():
    """Returns the words that run a command with so many bytes, in a cgroup below this process's own."""
    entries = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = next((f"memory{path}" for _, kinds, path in entries if kinds == "memory"), f".{entries[-1][2]}")
    folder = Path("/sys/fs/cgroup", own, f"test-{uuid.uuid4().hex[:8]}")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("no cgroup can be made here")

    def with_limit(count):
        for limit in (*folder.glob("memory.max"), *folder.glob("memory.limit_in_bytes")):
            limit.write_text(str(count))
            return ["sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "sh"]
        pytest.skip("memory cannot be limited here")

    yield with_limit
    folder.rmdir()


@pytest.mark.parametrize(
    ("shape", "gradients"),
    [
        pytest.param("1024 4 40", "passed", marks=pytest.mark.slow),
        ("6000 4 1", "skipped"),
        pytest.param("16 1000000 5", "skipped", marks=pytest.mark.slow),
    ],
    ids=["paged", "one_large_weight", "activations"],
)
def test_a_replay_keeps_within_the_containers_memory(shape, gradients, container, tmp_path):
    (tmp_path / "train.py").write_text(HUNGRY)
    words = [tmp_path / "train.py", *shape.split()]
    python = [*container(1100 * 2**20), sys.executable]
    unwatched = subprocess.check_output([*python, *words])
    watch = ["-m", "orchestrator", "watch", "--out", tmp_path / "out"]
    assert subprocess.check_output([*python, *watch, *words]) == unwatched
    (trial,) = orchestrator.load(tmp_path / "out").trials
    assert (trial.verdict, states(trial)["gradients"]) == ("stable", gradients)


def test_the_limit_of_any_cgroup_above_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(free_memory, "_CGROUPS", tmp_path)
    if "0::" not in Path("/proc/self/cgroup").read_text():
        pytest.skip("this kernel has only the first version of cgroups")
    files = {"max": 2**30, "high": "max", "current": 2**29, "stat": f"anon 1\ninactive_file {2**28}"}
    for name, content in files.items():
        (tmp_path / f"memory.{name}").write_text(str(content))
    assert free_memory.on_the_host() == 2**30 - 2**29 + 2**28 - 2**27


def test_a_replay_that_runs_out_of_memory_frees_all_that_it_took(tmp_path, monkeypatch):
    taken = []

    def passes(*_):
        taken.append(weakref.ref(held := torch.ones(8)))
        raise torch.OutOfMemoryError(f"CUDA out of memory, with {held.numel()} values")

    monkeypatch.setattr(Replayer, "_passes", passes)
    model = nn.Linear(4, 1)
    gc.disable()
    try:
        with orchestrator.watch(model, out=tmp_path):
            train(model)
            assert taken and not any(each() is not None for each in taken)
    finally:
        gc.enable()
    (trial,) = orchestrator.load(tmp_path).trials
    assert (trial.verdict, states(trial)["gradients"]) == ("stable", "skipped")


def test_a_loop_that_catches_its_own_lack_of_memory_gets_that_memory_back(tmp_path):
    taken = []

    class Greedy(nn.Linear):
        def forward(self, x):
            taken.append(weakref.ref(held := super().forward(x)))
            raise torch.OutOfMemoryError(f"out of memory, with {held.numel()} values")

    with orchestrator.watch(model := Greedy(4, 1), out=tmp_path):
        with contextlib.suppress(torch.OutOfMemoryError):
            model(torch.ones(4))
        assert taken[0]() is None


def test_what_is_kept_of_the_inputs_is_bounded(monkeypatch):
    class OnACard(torch.Tensor):
        is_cpu = False

    monkeypatch.setattr(kept_inputs, "_ON_THE_CARD", 2**20)
    inputs = kept_inputs.KeptInputs()
    inputs.host_limit = 2**21
    kept = [inputs.keep(torch.ones(2**17).as_subclass(OnACard)) for _ in range(8)]
    assert (inputs.on_the_card, inputs.on_the_host) == (2**20, 2**21)
    assert [each.is_meta for each in kept] == [False] * 6 + [True] * 2
    del kept
    assert (inputs.on_the_card, inputs.on_the_host) == (0, 0)


def test_nothing_is_read_while_a_cuda_graph_is_captured(tmp_path, monkeypatch):
    """With a stand-in for the capture, in which any read on the host would raise."""
    model, reads = nn.Linear(4, 1), []
    with orchestrator.watch(model, out=tmp_path):
        train(model)
        with monkeypatch.context() as capture:
            capture.setattr(
                recorder.Recorder, "device", property(lambda _: torch.device("cuda")), raising=False
            )
            capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            for name in ("tolist", "item", "__float__", "__bool__"):
                capture.setattr(torch.Tensor, name, lambda _, name=name: reads.append(name))
            train(model, steps=1)
    (trial,) = orchestrator.load(tmp_path).trials
    assert reads == [] and trial.verdict == "inconclusive" and "CUDA graph" in trial.reason


CALLS, SEEN, NUMBERS, TOTAL = 0, [], itertools.count(), torch.zeros(())
SETTINGS = {"counts": collections.Counter()}


def test_a_replay_leaves_the_scripts_own_state_as_it_was(tmp_path, capsys):
    in_a_closure, log, temperature = 0, (tmp_path / "log").open("w"), torch.ones((), requires_grad=True)

    class Meter:
        value = 0

    meter = Meter()

    class Net(nn.Linear):
        calls = 0

        def forward(self, x):
            global CALLS
            nonlocal in_a_closure
            CALLS, in_a_closure, Net.calls, meter.value = (next(NUMBERS) + 1,) * 4
            SEEN.append(x.shape)
            TOTAL.add_(1)
            SETTINGS["counts"]["calls"] += 1
            print("x", file=log)
            print("x")
            with (tmp_path / "appended").open("a") as file:
                file.write("x\n")
            return super().forward(x) * temperature

    with log, orchestrator.watch(model := Net(4, 1), out=tmp_path / "out"):
        train(model)
        gradient = temperature.grad.clone()
    assert orchestrator.load(tmp_path / "out").trials[0].metrics["gradient_error"] > 0
    lines = [(tmp_path / name).read_text().count("x") for name in ("log", "appended")]
    counts = [CALLS, in_a_closure, Net.calls, meter.value, len(SEEN), TOTAL, SETTINGS["counts"]["calls"]]
    assert [*counts, next(NUMBERS), *lines, capsys.readouterr().out.count("x")] == [12] * 11
    assert temperature.grad == gradient


def test_another_thread_has_its_model_and_its_files_during_a_replay(tmp_path):
    def meanwhile():
        with (tmp_path / "checkpoint").open("w") as file:
            file.write(str(model.owner(None) is model))

    class Owner(nn.Module):
        def forward(self, _):
            return self.holder[0]

    class Net(nn.Linear):
        def forward(self, x):
            if self is not model:
                (thread := threading.Thread(target=meanwhile)).start()
                thread.join()
            return super().forward(x)

    model = Net(4, 1)
    model.owner = Owner()
    model.owner.holder = [model]
    with orchestrator.watch(model, out=tmp_path / "out"):
        train(model)
    assert (tmp_path / "checkpoint").read_text() == "True"
