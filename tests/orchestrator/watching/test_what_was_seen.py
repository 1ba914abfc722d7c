"""`stable` means that we looked: each run says how it ended, and which checks it skipped."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import orchestrator
from orchestrator.workers.jobs.dispatch import run_job
from orchestrator.workers.probes import PROBES
from orchestrator.workers.runtime import free_memory
from orchestrator.workers.schema.messages import Job
from orchestrator.workers.schema.spec import Spec, Train

SCRIPTS, ROOT = Path(__file__).parent / "scripts", Path(__file__).parents[3]


def states(trial):
    return {check["name"]: check["state"] for check in trial["checks"]}


@pytest.mark.parametrize(
    ("how", "verdict", "ended", "step"),
    [
        ("healthy", "stable", "finished", None),
        ("brief", "inconclusive", "finished", None),
        ("raises", "inconclusive", "raised", None),
        ("returns", "broken", "finished", 5),
        ("last_update", "broken", "finished", 19),
        ("skipping", "inconclusive", "finished", 5),
        ("thread", "broken", "finished", 5),
    ],
)
def test_a_run_gets_its_last_word(how, verdict, ended, step, watched):
    ran = watched("endings.py", how)
    trial = ran.trial
    assert (trial["verdict"], trial["ended"], trial["fault"] and trial["fault"]["step"]) == (
        verdict,
        ended,
        step,
    )
    assert (ran.folder / "report.html").exists()
    assert how != "raises" or "a corrupt shard" in trial["reason"]
    assert how != "healthy" or set(states(trial).values()) == {"passed"}


def test_a_thread_that_takes_over_is_followed(watched):
    assert watched("endings.py", "later_thread").trial["fault"]["op"] == "mul"


def test_a_run_is_running_and_then_stopped_or_lost(watched, orchestrate):
    assert watched("endings.py", "overflow", on_fault="stop").trial["ended"] == "stopped"
    orchestrate("watch", "--out", "killed", SCRIPTS / "endings.py", "killed", expect=-9)
    (trial,) = orchestrate.report("killed")["trials"]
    assert (trial["verdict"], trial["ended"]) == ("inconclusive", "lost")
    with orchestrator.watch(nn.Linear(1, 1), out=orchestrate.folder / "open") as run:
        assert orchestrator.load(run.folder).trials[0].ended == "running"


@pytest.mark.parametrize("how", ["fork", "spawn", "subprocess"])
def test_a_process_that_the_script_starts_is_followed(how, orchestrate, line_of):
    said = orchestrate("watch", "--out", "out", SCRIPTS / "endings.py", how).stderr
    trial = orchestrate.report("out")["trials"][0]
    assert (trial["fault"]["source"], trial["fault"]["step"]) == (line_of("endings.py", "# overflows"), 5)
    assert trial["ended"] == "finished" and "is broken" in " ".join(said.split())


@pytest.mark.parametrize(
    ("how", "verdict"), [("overflow", "broken"), ("skipping", "broken"), ("healthy", "stable")]
)
def test_with_no_room_for_a_replay_a_failure_is_still_found(how, verdict, watched, monkeypatch):
    monkeypatch.setattr(free_memory, "on_the_host", lambda: 0)
    ran = watched("endings.py", how)
    trial = ran.trial
    assert (trial["verdict"], states(trial)["gradients"]) == (verdict, "skipped")
    assert verdict == "stable" or (trial["fault"]["step"], states(trial)["location"]) == (5, "skipped")
    for shown in (ran.said, ran.then("report").out, ran.then("report", "--format", "html").out):
        assert "A replay needs about" in " ".join(shown.split())
    assert ran.then("export", "--to", "torch").code == 3


def test_a_trial_that_skipped_a_check_is_not_recommended(orchestrate):
    orchestrate.recipe(
        changes="""
        def loss(model, batch, calls=[]):
            calls.append(model)
            assert model is calls[0], "no second model"
            return nn.functional.mse_loss(model(batch[0]), batch[1])
        """
    )
    said = orchestrate("check", "model.py", "precision=bf16-mixed", "train.steps=4", "--out", "out").stdout
    report = orchestrate.report("out")
    trial, twin = report["trials"]
    assert (trial["verdict"], states(trial)["gradients"]) == ("stable", "skipped") and "stable (4) ?" in said
    assert list(report["recommended"].values()) == [twin["id"]]


def test_the_probe_in_the_manual_is_a_check_of_a_trial_and_of_a_watched_run(watched, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    (tmp_path / "probe.py").write_text(code)
    before = list(PROBES)
    try:
        runpy.run_path(str(tmp_path / "probe.py"))
        measured = run_job(Job(Spec(f"{ROOT}/tests/workers/shapes.py:Dropout", train=Train(steps=3))))
        assert measured.check("large_weights").state == "passed"
        assert states(watched("endings.py", "healthy").trial)["large_weights"] == "passed"
        model = nn.Linear(4, 1)
        nn.init.constant_(model.weight, 1e4)
        with orchestrator.watch(
            model, optimizer := torch.optim.SGD(model.parameters(), 0.1), out=tmp_path / "o"
        ):
            for _ in range(4):
                model(torch.ones(2, 4)).mean().backward()
                optimizer.step()
    finally:
        PROBES[:] = before
    (trial,) = orchestrator.load(tmp_path / "o").trials
    assert (trial.verdict, states(trial)["large_weights"]) == ("degraded", "failed")


def by_hand(weights):
    for weight in weights:
        weight.grad.data.clamp_(-0.01, 0.01)


def with_total_norm(weights):
    nn.utils.clip_grads_with_norm_(weights, 0.1, nn.utils.get_total_norm([each.grad for each in weights]))


@pytest.mark.parametrize(
    "clip",
    [
        by_hand,
        with_total_norm,
        lambda weights: nn.utils.clip_grad_norm_(iter(weights), 0.1),
        lambda weights: nn.utils.clip_grad_norm_(weights, 0.1, "inf"),
        lambda weights: nn.utils.clip_grad_value_(weights, 0.01),
    ],
)
def test_the_norm_is_logged_from_before_any_clipping(clip, tmp_path):
    model, norms = nn.Linear(16, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with orchestrator.watch(model, out=tmp_path):
        for _ in range(4):
            for _ in range(2):
                (100 * model(torch.randn(8, 16)).square().mean()).backward()
            norms.append(float(torch.cat([each.grad.flatten() for each in model.parameters()]).norm()))
            clip(list(model.parameters()))
            optimizer.step()
            optimizer.zero_grad()
    assert orchestrator.load(tmp_path).trials[0].per_step.grad_norm == pytest.approx(norms, rel=1e-5)


def test_a_compiled_backward_pass_is_a_step(watched, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "model = torch.nn.Linear(4, 1)\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "@torch.compile(backend='eager')\n"
        "def passes(x):\n"
        "    (loss := model(x).square().mean()).backward()\n"
        "    return loss\n"
        "for _ in range(6):\n"
        "    print(passes(torch.randn(8, 4)).item()); optimizer.step(); optimizer.zero_grad()\n"
    )
    ran = watched(tmp_path / "train.py")
    assert ran.trial["losses"] == pytest.approx(list(map(float, ran.out.split())))
    assert states(ran.trial)["ranges"] == "skipped"


def test_a_tensor_outside_any_module_is_watched(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "vector = torch.zeros(8, dtype=torch.float16, requires_grad=True)\n"
        "optimizer = torch.optim.Adam([vector])\n"
        "for _ in range(4):\n"
        "    (1e-4 * vector.float().sum()).backward(); optimizer.step(); optimizer.zero_grad()\n"
    )
    subprocess.run([sys.executable, "-m", "orchestrator", "watch", "--out", "out", "train.py"], cwd=tmp_path)
    (trial,) = orchestrator.load(tmp_path / "out").trials
    assert (trial.verdict, trial.fault.phase, trial.fault.step) == ("broken", "optimizer", 0)


@pytest.mark.parametrize(("momentum", "verdict"), [(1e-3, "degraded"), (0.5, "stable")])
def test_a_stuck_buffer_is_found_with_no_twin(momentum, verdict, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(16, 32), nn.BatchNorm1d(32, momentum=momentum), nn.Linear(32, 1)
    ).bfloat16()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    with orchestrator.watch(model, out=tmp_path):
        for _ in range(40):
            x = torch.randn(64, 16).bfloat16()
            (model(x) - x[:, :1]).float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    (trial,) = orchestrator.load(tmp_path).trials
    assert trial.verdict == verdict and (verdict == "stable" or "1.running_var" in trial.fault.message)


def test_two_optimizers_that_share_a_loss_can_diverge(tmp_path):
    torch.manual_seed(0)
    model, inputs = nn.Linear(4, 1), torch.randn(16, 4)
    optimizers = [torch.optim.SGD([weight], lr=1.2) for weight in model.parameters()]
    with orchestrator.watch(model, optimizers, out=tmp_path):
        for _ in range(12):
            model.zero_grad()
            model(inputs).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
    assert "the loss rose" in orchestrator.load(tmp_path).trials[0].reason
