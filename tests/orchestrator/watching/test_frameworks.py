import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import orchestrator

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture(autouse=True)
def own_accelerate_state():
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


def last_line(text):
    return text.splitlines()[-1]


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_a_frameworks_fault_is_located_and_no_bit_changes(framework, watched, unwatched, line_of):
    ran = watched("frameworks.py", framework)
    assert last_line(ran.out) == last_line(unwatched("frameworks.py", framework))
    fault = [ran.trial["fault"][key] for key in ("kind", "module", "op", "source", "step")]
    assert fault == ["nonfinite", "squash", "log", line_of("frameworks.py", "# makes inf"), 4]


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_its_callback_heals_it(framework, unwatched, tmp_path):
    assert last_line(unwatched("frameworks.py", framework, str(tmp_path))).startswith("finite")
    (trial,) = orchestrator.load(tmp_path).trials
    assert (trial.steps, trial.fault.step, trial.fix.fp32_modules) == (8, 4, ["squash"])


def on_two_ranks(*words):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, *words],
            env=os.environ | common | {"RANK": str(rank), "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        printed = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    return [[line.split()[2:] for line in text.splitlines() if line[:1].isdigit()] for text in printed]


@pytest.mark.parametrize("wrap", [pytest.param("ddp", marks=pytest.mark.slow), "fsdp"])
def test_a_fault_on_one_rank_is_healed_on_both(wrap, tmp_path, line_of):
    watch = ["-m", "orchestrator", "watch", "--out", str(tmp_path), "--on-fault", "heal"]
    first, second = on_two_ranks(*watch, str(SCRIPTS / "ranks.py"), wrap)
    assert first == second and first[-1][0] == "finite" and first[-1] != first[0]
    (trial,) = orchestrator.load(tmp_path).trials
    fault = trial.fault
    assert (fault.module, fault.source, fault.step) == ("2", line_of("ranks.py", "# overflows"), 5)
    assert fault.message.startswith("On rank 1") and (trial.wrap, trial.world_size) == (wrap, 2)
    assert trial.metrics["skipped_steps"] == 1 and (tmp_path / "step" / "weights.safetensors").exists()
