import csv
import io
import json
import signal
import subprocess
import sys

import pytest

MISBEHAVING = """
import os, subprocess, sys, time

def loss(model, batch, config):
    how = config.model.how
    if how == "segfault":
        import ctypes
        ctypes.string_at(0)
    if how == "exit":
        os._exit(7)
    if how == "hang":
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(999)"], start_new_session=True)
        time.sleep(999)
    if how == "raise":
        raise KeyError("labels")
    if how == "memory":
        torch.empty(2**50)
    if how == "killed once" and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), 9)
    return nn.functional.mse_loss(model(batch[0]), batch[1])
"""
SLOW = """
import time

def loss(model, batch, config):
    with open("steps.log", "a") as log:
        print(config.seed, file=log)
    time.sleep(0.1)
    return nn.functional.mse_loss(model(batch[0]), batch[1])
"""


@pytest.fixture(scope="module")
def first_sweep(module_orchestrate):
    """What `init` writes, run from a folder whose own modules have the names of ours."""
    for name in ("workers.py", "recipes/__init__.py", "conf/__init__.py"):
        module_orchestrate.write(name, "raise SystemExit('the wrong module')")
    module_orchestrate("init", "start")
    words = (
        "sweep",
        "start/sweep.yaml",
        "train.steps=12",
        "--out",
        "out",
        "precision=fp32,tf32,fp16-mixed,bf16-true",
    )
    return words, module_orchestrate(*words)


def test_a_sweep_prints_progress_to_stderr_and_verdicts_to_stdout(first_sweep, module_orchestrate):
    _, done = first_sweep
    assert "[8/8]" in done.stderr and "[8/8]" not in done.stdout
    assert done.stdout.count("stable (12)") == 6
    assert (module_orchestrate.folder / "out/report.html").stat().st_size > 10_000
    assert module_orchestrate.processes() == []


def test_the_report_recommends_the_leanest_stable_set_up(first_sweep, module_orchestrate):
    report = module_orchestrate.report("out")
    trials = {(trial["precision"], trial["wrap"]): trial for trial in report["trials"]}
    assert trials["tf32", "none"]["verdict"] == "skipped"
    assert trials["fp16-mixed", "checkpoint"]["twin"] == trials["fp32", "checkpoint"]["id"]
    assert trials["fp32", "none"]["losses"] == pytest.approx(trials["fp32", "checkpoint"]["losses"], rel=1e-5)
    assert trials["bf16-true", "checkpoint"]["outlook"]["kind"] == "stalled"  # or it would be the leanest
    assert report["recommended"] == {"my_model.py": trials["fp16-mixed", "checkpoint"]["id"]}
    used = trials["fp16-mixed", "none"]["dtypes"]["used"]
    assert used == {"weights": ["float32"], "compute": ["float16"], "optimizer": ["float32"]}
    rows = list(csv.DictReader(io.StringIO(module_orchestrate("report", "out", "--format", "csv").stdout)))
    assert [row["id"] for row in rows] == [trial["id"] for trial in report["trials"]]


def test_a_second_run_repeats_only_a_damaged_trial(first_sweep, module_orchestrate):
    before = module_orchestrate.report("out")["trials"]
    damaged, *others = [module_orchestrate.folder / f"out/trials/{trial['id']}.json" for trial in before]
    times = [file.stat().st_mtime_ns for file in others]
    damaged.write_text('{"format": 1, "id": "')
    module_orchestrate(*first_sweep[0])
    assert [file.stat().st_mtime_ns for file in others] == times
    assert module_orchestrate.report("out")["trials"][0]["losses"] == before[0]["losses"]


def test_a_stored_trial_runs_again_without_ray(first_sweep, module_orchestrate):
    trial = module_orchestrate.report("out")["trials"][2]
    file = module_orchestrate.folder / f"out/trials/{trial['id']}.json"
    done = subprocess.run(
        [sys.executable, "-m", "orchestrator.workers", file], capture_output=True, check=True
    )
    assert json.loads(done.stdout)["losses"] == trial["losses"]


@pytest.mark.slow
def test_plan_predicts_the_sweeps_trials_and_a_budget_skips_those_that_cannot_fit(
    first_sweep, module_orchestrate
):
    words = ("start/sweep.yaml", "train.steps=12", "precision=fp32,bf16-true", "wrap=none")
    measured = {
        trial["id"]: trial["metrics"]["peak_bytes"] for trial in module_orchestrate.report("out")["trials"]
    }
    fp32, bf16 = json.loads(module_orchestrate("plan", *words, "--format", "json").stdout)["trials"]
    for trial in (fp32, bf16):
        assert trial["metrics"]["peak_bytes"] == pytest.approx(measured[trial["id"]], rel=0.05)
    between = measured[fp32["id"]] + measured[bf16["id"]]  # of a budget this small, half is usable
    module_orchestrate("sweep", *words, "--memory", f"{between}B", "--out", "lean")
    report = module_orchestrate.report("lean")
    assert [trial["verdict"] for trial in report["trials"]] == ["skipped", "stable"]
    assert report["trials"][1]["outlook"] and report["recommended"] == {}  # what does not fit is no fallback


def test_a_dry_run_draws_the_wrap_tree_and_writes_nothing(orchestrate):
    orchestrate("init")
    shown = orchestrate(
        "sweep", "sweep.yaml", "wrap=fsdp-checkpoint", "wrap.order=outside", "--dry-run"
    ).stdout
    assert "layers.1 [checkpoint > FSDP]" in shown and "4 trials" in shown
    assert not (orchestrate.folder / "sweeps").exists()


def test_a_crash_a_hang_or_a_lack_of_memory_costs_one_trial(orchestrate):
    orchestrate.recipe(changes=MISBEHAVING)
    ways = "model.how=hang,segfault,exit,raise,memory,killed once,well"
    orchestrate("check", "model.py", "precision=fp32", ways, "resources.timeout=12", "--out", "out", expect=1)
    trials = {trial["settings"]["model.how"]: trial for trial in orchestrate.report("out")["trials"]}
    reasons = {how: trial["reason"] for how, trial in trials.items() if trial["verdict"] == "error"}
    assert set(reasons) == {"hang", "segfault", "exit", "raise"}
    assert (
        "Timed out" in reasons["hang"]
        and "Segmentation" in reasons["segfault"]
        and "code 7" in reasons["exit"]
    )
    assert "KeyError" in reasons["raise"] and "model.py:" in reasons["raise"]
    assert (trials["memory"]["verdict"], trials["memory"]["fault"]["kind"]) == ("broken", "out_of_memory")
    assert trials["killed once"]["losses"] == trials["well"]["losses"]
    assert orchestrate.processes() == []


def test_a_rank_that_dies_or_raises_ends_its_trial(orchestrate):
    changes = MISBEHAVING.replace("config.model.how", "config.model.how * torch.distributed.is_initialized()")
    orchestrate.recipe(
        changes=changes.replace("    if how ==", "    if how and torch.distributed.get_rank() and how ==")
    )
    words = ("precision=fp32", "wrap=ddp", "model.how=exit,raise,well", "train.steps=3")
    orchestrate("check", "model.py", *words, "--out", "out", expect=1)
    died, raised, well = orchestrate.report("out")["trials"]
    assert "code 7" in died["reason"] and "KeyError" in raised["reason"] and well["verdict"] == "stable"
    assert orchestrate.processes() == []


def test_a_trial_that_changes_global_state_leaves_the_next_one_alone(orchestrate):
    vandal = """
        torch.set_default_dtype(torch.bfloat16)
        torch.manual_seed = lambda seed: None
        nn.functional.mse_loss = nn.functional.l1_loss
        nn.GELU = nn.Tanh
        """
    orchestrate.recipe("a.py")
    orchestrate.recipe("b.py", vandal)
    orchestrate.write("more/a_again.py", "from a import batches, build, loss")
    orchestrate.write("aba.yaml", "sweep: {recipe: [a.py, b.py, more/a_again.py]}\ntrain: {steps: 5}")
    orchestrate("sweep", "aba.yaml", "--out", "out")
    a, b, a_again = (trial["losses"] for trial in orchestrate.report("out")["trials"])
    assert a == a_again != b


@pytest.mark.parametrize(
    "blow", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)], ids=["SIGKILL", "Ctrl-C"]
)
def test_an_interrupted_sweep_leaves_no_process_and_resumes_without_loss_or_repeat(orchestrate, blow):
    orchestrate.recipe(changes=SLOW)
    words = ("check", "model.py", "precision=fp32", "seed=range(0,8)", "train.steps=8", "--out", "out")
    results, steps = orchestrate.folder / "out/trials", orchestrate.folder / "steps.log"
    sweep = orchestrate.start(*words)
    orchestrate.wait_until(lambda: list(results.glob("*.json")))
    sweep.send_signal(blow)
    _, err = sweep.communicate()
    if blow == signal.SIGINT:
        assert sweep.returncode == 130 and "--out out" in err and "Traceback" not in err
    orchestrate.wait_until(lambda: not orchestrate.processes(), seconds=30 if blow == signal.SIGKILL else 0)
    finished = {trial["seed"]: trial["losses"] for trial in orchestrate.report("out")["trials"]}
    assert 0 < len(finished) < 8
    steps.unlink()

    orchestrate(*words)
    after = {trial["seed"]: trial["losses"] for trial in orchestrate.report("out")["trials"]}
    assert len(after) == 8 and after.items() >= finished.items()
    assert set(map(int, steps.read_text().split())) == set(after) - set(finished)


def test_a_twin_that_does_not_fit_takes_smaller_micro_batches(orchestrate):
    hungry = """
        def loss(model, batch):
            torch.empty(2**50 if len(batch[0]) * next(model.parameters()).element_size() > 32 else 1)
            return nn.functional.mse_loss(model(batch[0]), batch[1])
        """
    orchestrate.recipe(changes=hungry)
    orchestrate("check", "model.py", "precision=bf16-master", "train.steps=20", "--out", "out")
    trial, whole, halved = orchestrate.report("out")["trials"]
    assert (trial["verdict"], trial["twin"]) == ("stable", halved["id"])
    assert (whole["fault"]["kind"], halved["settings"]) == ("out_of_memory", {"train.accumulate": 2})
