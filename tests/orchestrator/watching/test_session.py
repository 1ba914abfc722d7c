"""What `watch` promises of any run: its exit code, its folder, its own failures and its dependencies."""

import json
import signal
import subprocess
import sys
import textwrap
from dataclasses import replace

import pytest
import torch
from torch import nn

import orchestrator
from orchestrator.workers.attach import adapter
from orchestrator.workers.watch import schedules
from tests.orchestrator.tracking.offline_files import offline_runs


def write(folder, text):
    (folder / "train.py").write_text(textwrap.dedent(text))
    return folder / "train.py"


class Energy(nn.Module):
    def forward(self, x):
        return (x * x + 1).log()


def set_up():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), Energy(), nn.Linear(4, 1))
    return model, torch.optim.SGD(model.parameters(), 1e-3)


def train(model, optimizer, sizes):
    for size in sizes:
        with torch.autocast("cpu", torch.float16):
            loss = model(size * torch.linspace(-1, 1, 16).view(4, 4)).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_script_keeps_its_arguments_its_stdout_and_its_exit_code(watched, tmp_path):
    script = write(tmp_path, "import sys; print(__name__, *sys.argv[1:]); sys.exit(5)")
    ran = watched(script, "--out", "x", "-h")
    assert (ran.code, ran.out) == (5, "__main__ --out x -h\n") and "No training step was seen" in ran.said


def test_a_scripts_traceback_holds_none_of_our_frames(watched, tmp_path):
    ran = watched(write(tmp_path, "raise KeyError('lost')"))
    assert ran.code == 1 and "KeyError: 'lost'" in ran.err and "runpy" not in ran.err


def test_bad_input_is_refused_before_the_script_runs(watched, tmp_path):
    assert watched("absent.py").code == 2 and not (tmp_path / "watched").exists()
    (tmp_path / "watched").mkdir()
    (tmp_path / "watched" / "thesis.tex").touch()
    ran = watched(write(tmp_path, "print('ran')"))
    assert (ran.code, ran.out) == (2, "") and "holds other files" in ran.said


def test_a_restarted_job_keeps_the_earlier_findings(watched):
    watched("loops.py", "plain", "--loud-from", "2")
    ran = watched("loops.py", "plain")
    assert ran.trial["verdict"] == "stable"
    assert orchestrator.load(ran.folder / "earlier" / "1").trials[0].fault.step == 2


@pytest.mark.parametrize("part", ["before_forward", "around_call", "before_update", "after_update"])
def test_a_failure_of_ours_leaves_the_run_alone(part, watched, unwatched, monkeypatch):
    monkeypatch.setattr(adapter.Adapter, part, lambda *_: 1 / 0)
    ran = watched("loops.py", "scaled")
    assert (ran.code, ran.out) == (0, unwatched("loops.py", "scaled"))
    assert "the run went on" in ran.said and ran.trial["verdict"] == "error"


def test_a_loop_is_watched_in_one_line_and_torch_is_left_as_it_was(tmp_path):
    model, optimizer = set_up()
    before = nn.Module.__call__, torch.autograd.backward, torch.compile
    with orchestrator.watch(model, optimizer, out=tmp_path, on_fault="heal") as run:
        train(model, optimizer, [1, 1, 1000, 1000])
        assert (run.fault.kind, run.fault.module, run.fault.step) == ("overflow", "1", 2)
    assert (nn.Module.__call__, torch.autograd.backward, torch.compile) == before
    assert not torch.overrides._get_current_function_mode_stack()
    model, optimizer = set_up()
    orchestrator.apply_plan(model, run.folder / orchestrator.load(run.folder).trials[0].fix.plan)
    train(model, optimizer, [1000])
    assert model[0].weight.isfinite().all()


def test_stop_raises_before_the_weights_are_spoiled(tmp_path):
    model, optimizer = set_up()
    watching = orchestrator.watch(model, optimizer, out=tmp_path, on_fault="stop")
    with pytest.raises(orchestrator.OrchestrateError, match="overflow in 1"), watching:
        train(model, optimizer, [1, 1000])
    assert model[0].weight.isfinite().all()


def test_a_run_that_cannot_be_healed_is_stopped(tmp_path):
    model, optimizer = set_up()
    watching = orchestrator.watch(model, optimizer, out=tmp_path, on_fault="heal")
    with pytest.raises(orchestrator.OrchestrateError, match="Bad data"), watching:
        train(model, optimizer, [1] + [torch.nan] * 100)


def test_steady_growth_is_warned_of_before_it_overflows(tmp_path, capsys):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.LayerNorm(4), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with orchestrator.watch(model, optimizer, out=tmp_path) as run:
        train(model, optimizer, [100 * (step + 1) for step in range(60)])
    assert run.fault is None and "0 grows steadily" in " ".join(capsys.readouterr().err.split())


def test_a_long_run_is_thinned_and_keeps_its_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(schedules, "WATCHED_TINY", replace(schedules.WATCHED_TINY, most_steps_kept=16))
    model, optimizer = set_up()
    with orchestrator.watch(model, optimizer, out=tmp_path):
        for step in range(100):
            optimizer.param_groups[0]["lr"] = 1e-6 * step
            train(model, optimizer, [1])
    (trial,) = json.loads(orchestrator.load(tmp_path).to_json())["trials"]
    assert (trial["steps"], trial["watched"]["stride"]) == (100, 8)
    assert trial["per_step"]["lr"] == [1e-6 * step for step in range(0, 100, 8)]


def test_wandb_gets_the_steps_and_the_verdict(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(tmp_path))
    model, optimizer = set_up()
    try:
        with orchestrator.watch(model, optimizer, out=tmp_path / "run", wandb=True):
            train(model, optimizer, [1, 1000])
    finally:
        wandb.teardown()
    (run,) = offline_runs(tmp_path / "run")
    assert run.history[0]["orchestrate/loss"] > 0 and run.summary["orchestrate/verdict"] == "broken"


def test_it_needs_only_torch_numpy_and_safetensors_and_its_folder_survives_a_kill(tmp_path):
    script = write(
        tmp_path,
        """
        import os, signal, sys
        assert "torch" not in sys.modules and "numpy" not in sys.modules
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for size in (1, 1, 6e4):
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.ones(2, 4) * size * 100).float().mean()
            loss.backward()
            optimizer.step()
        import orchestrator
        orchestrator.apply_plan(model, {"precision": "fp16-mixed", "fp32_modules": ["0"]})
        orchestrator.watch
        os.kill(os.getpid(), signal.SIGKILL)
        """,
    )
    launcher = """
        import importlib.metadata as metadata, re, sys
        def needs(name):
            found = {name.lower().replace("_", "-")}
            for line in metadata.requires(name) or ():
                if ";" not in line:
                    found |= needs(re.match(r"[\\w.-]+", line)[0])
            return found
        allowed = needs("torch") | needs("numpy") | needs("safetensors") | {"orchestrate"}
        for module, names in metadata.packages_distributions().items():
            if not {name.lower().replace("_", "-") for name in names} & allowed:
                sys.modules.setdefault(module, None)
        assert sys.modules["yaml"] is sys.modules["psutil"] is sys.modules["transformers"] is None
        from orchestrator.cli import main
        main(sys.argv[1:])
        """
    words = ["watch", "--out", str(tmp_path / "run"), str(script)]
    ended = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(launcher), *words], capture_output=True, text=True
    )
    assert ended.returncode == -signal.SIGKILL, ended.stderr
    (trial,) = orchestrator.load(tmp_path / "run").trials
    assert (trial.verdict, trial.fault.kind, trial.fault.step) == ("broken", "overflow", 2)


def test_a_fault_after_bad_data_is_healed_and_has_its_plan(tmp_path):
    model, optimizer = set_up()
    with orchestrator.watch(model, optimizer, out=tmp_path, on_fault="heal"):
        train(model, optimizer, [1, torch.nan, 1, 1000, 1000])
    (trial,) = orchestrator.load(tmp_path).trials
    assert (trial.fault.step, trial.fix.fp32_modules) == (1, ["1"]) and (tmp_path / trial.fix.plan).exists()
    assert any("Step 3 had a fault too" in warning for warning in trial.warnings)


@pytest.mark.parametrize(("peak", "verdict"), [(0.1, "stable"), (1e-6, "broken")])
def test_updates_lost_in_a_warm_up_are_no_stall(peak, verdict, tmp_path):
    torch.manual_seed(0)
    model = nn.Linear(16, 16).bfloat16()
    optimizer = torch.optim.Adam(model.parameters())
    with orchestrator.watch(model, out=tmp_path):
        for step in range(10):
            optimizer.param_groups[0]["lr"] = peak * 0.01 ** max(0, 6 - step)
            model(torch.randn(8, 16).bfloat16()).float().sin().mean().add(10).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert orchestrator.load(tmp_path).trials[0].verdict == verdict
