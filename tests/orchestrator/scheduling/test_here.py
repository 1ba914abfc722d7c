"""Jobs on this machine, without Ray."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.config.loading import load_check
from orchestrator.scheduling import hardware, here
from orchestrator.scheduling.work import Ended, Outcome, Started, Work
from orchestrator.workers.schema.records import Measurements

OVERFLOWS = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(8, 8)

    def forward(self, x):
        return self.wide(x * 1e6).tanh()

def build():
    return nn.Sequential(Block(), nn.Linear(8, 1))
"""


def without(orchestrate, *packages):
    """The environment in which no process can import these."""
    for name in packages:
        orchestrate.write(f"absent/{name}.py", f"raise ModuleNotFoundError('No module named {name}')")
    paths = [str(orchestrate.folder / "absent"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


@pytest.mark.slow
def test_check_and_fix_run_two_fsdp_ranks_without_ray_and_get_its_losses(orchestrate):
    orchestrate.recipe(changes=OVERFLOWS)
    check = ("check", "model.py", "precision=fp16-mixed", "wrap=fsdp", "train.steps=6", "train.loss_scale=64")
    check += ("accept=[untrained]",)  # its tanh is flat
    no_ray = without(orchestrate, "ray")
    orchestrate(*check, "--out", "here", expect=3, **no_ray)
    orchestrate("fix", "here", **no_ray)
    assert orchestrate.processes() == []
    broken, twin = orchestrate.report("here")["trials"]
    assert (broken["world_size"], broken["fault"]["module"], broken["fix"]["verified"]) == (2, "0.wide", True)

    orchestrate(*check, *broken["fix"]["overrides"], "--address", "local", "--out", "on ray")
    fixed, twin_on_ray = orchestrate.report("on ray")["trials"]
    fixed_here = json.loads((orchestrate.folder / f"here/trials/{fixed['id']}.json").read_text())
    assert len(fixed["losses"]) == 6 and fixed["losses"] == fixed_here["measured"]["losses"]
    assert twin_on_ray["losses"] == twin["losses"]


def test_the_gpu_benchmark_runs_trials_with_torch_alone(orchestrate):
    code = """
import runpy, sys
gpu = runpy.run_path(sys.argv[1])
print(*gpu["blame"](gpu["results_of"]({0: gpu["spec_of"]("LinearOverflow", "fp16-mixed", "cpu", 3)})[0]))
"""
    done = subprocess.run(
        [sys.executable, "-c", code, Path(__file__).parents[3] / "benchmarks/gpu.py"],
        env=orchestrate.environment | without(orchestrate, "ray", "hydra", "omegaconf", "wandb", "fairscale"),
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["broken", "overflow", "middle.2"], done.stderr


@pytest.mark.slow
def test_a_search_that_is_killed_is_a_failure_and_costs_no_other_trial_its_fix(orchestrate):
    killed_in_a_search = """
import os, traceback

def loss(model, batch, config):
    if config.seed == 1 and any(frame.name == "search_modules" for frame in traceback.extract_stack()):
        os.kill(os.getpid(), 9)
    return nn.functional.mse_loss(model(batch[0]), batch[1])
"""
    orchestrate.recipe(changes=OVERFLOWS + killed_in_a_search)
    words = (
        "precision=fp16-mixed",
        "seed=1,0",
        "train.steps=6",
        "train.loss_scale=64",
        "resources.retries=1",
    )
    orchestrate("check", "model.py", *words, "--out", "out", expect=3)
    done = orchestrate("fix", "out", expect=1)
    assert "killed by signal 9" in done.stderr and "Nothing helped" not in done.stdout
    killed, other, *_ = orchestrate.report("out")["trials"]
    assert other["fix"]["verified"] and not (orchestrate.folder / f"out/fixes/{killed['id']}.json").exists()


def test_a_trial_whose_fork_server_is_killed_continues_from_its_checkpoint(orchestrate):
    kills_its_server_once = """
        import glob, os, time

        def loss(model, batch):
            if glob.glob("out/checkpoints/*/step-*.pt") and not os.path.exists("killed"):
                open("killed", "w").close()
                os.kill(os.getppid(), 9)
            time.sleep(0.1)
            return nn.functional.mse_loss(model(batch[0]), batch[1])
        """
    orchestrate.recipe(changes=kills_its_server_once)
    orchestrate(
        "check", "model.py", "precision=fp32", "train.steps=20", "train.checkpoint_every=2", "--out", "out"
    )
    (stored,) = (json.loads(file.read_text())["measured"] for file in orchestrate.folder.glob("out/trials/*"))
    assert stored["resumed_at"] and len(stored["losses"]) == 20
    assert orchestrate.processes() == []


def test_a_recipe_that_is_edited_during_its_sweep_runs_on_as_it_was(orchestrate):
    edits_itself = """
        import factor

        def loss(model, batch):
            for name, edit in (("factor.py", "VALUE = 100"), (__file__, "raise SystemExit")):
                open(name, "w").write(edit)
            return factor.VALUE * nn.functional.mse_loss(model(batch[0]), batch[1])
        """
    orchestrate.write("factor.py", "VALUE = 1")
    orchestrate.recipe(changes=edits_itself)
    one_at_a_time = f"resources.cpus={hardware.usable_cores()}"
    words = ("precision=fp32", "train.steps=2", "train.lr=1e-3,2e-3", one_at_a_time, "--out", "out")
    orchestrate("check", "model.py", *words)
    first, second = (trial["losses"] for trial in orchestrate.report("out")["trials"])
    assert len(second) == 2 and first[0] == second[0]


@pytest.mark.parametrize(
    ("visible", "asked", "cards"), [(None, [], "0 2 3"), ("7,4,5,6", [], "7 5 6"), (None, ["T4"], "1")]
)
def test_each_trial_has_cards_of_its_own_and_all_of_one_kind(monkeypatch, visible, asked, cards):
    monkeypatch.setattr(hardware, "_gpu_names", lambda: ["A100", "Tesla T4", "A100", "A100"])
    monkeypatch.setattr(hardware, "usable_cores", lambda: 16)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    given = {}

    def share_of(executor, work):
        return here.Share(work, range(work.ranks), sweep.resources, "")

    def supervise(share):
        given[share.work] = share.cards
        yield Outcome(Measurements())

    monkeypatch.setattr(here.Here, "share_of", share_of)
    monkeypatch.setattr(here, "supervise", supervise)
    grid = ["world_size=1"] if asked else ["world_size=1,2,3"]
    sweep = load_check("clip", ["device=cuda", *grid, *(f"resources.accelerator={name}" for name in asked)])
    with here.Here(sweep) as executor:
        for trial in sweep.trials:
            executor.add(Work(trial.spec))
        updates = list(executor.run())
    in_use = set()
    for update in updates:
        if isinstance(update, Started):
            assert len(given[update.work]) == update.work.ranks and not in_use & set(given[update.work])
            in_use |= set(given[update.work])
        elif isinstance(update, Ended):
            in_use -= set(given[update.work])
    assert {card for taken in given.values() for card in taken} == set(cards.split())
