"""`script:` recipes. A trial in fp32 must do what the script itself does."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from orchestrator.errors import InputError
from orchestrator.recipes.catalog import looks_like_a_script
from orchestrator.workers.jobs.dispatch import run_job
from orchestrator.workers.jobs.recipes import load_recipe, record_scripts
from orchestrator.workers.schema.messages import Job
from orchestrator.workers.schema.spec import Spec, Train

SCRIPTS = Path(__file__).parent / "scripts"
SCRIPT = """
    import sys, torch
    from torch import nn
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.3}]
    optimizer = torch.optim.SGD(groups, 0.5, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 3))
    for step in range(6):
        total = 0
        for _ in range(2):
            x = torch.randn(4, 5, 4)
            loss = nn.functional.cross_entropy(model(x).view(20, 3), x[..., :3].argmax(-1).view(20)) / 2
            loss.backward()
            total += loss.item()
        print(total)
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    """


def spec_of(script, *arguments, precision="fp32", **train):
    return Spec(
        f"script:{SCRIPTS / script}", precision, train=Train(**{"steps": 6} | train), script_args=[*arguments]
    )


def take_over(spec):
    record_scripts(Job(spec))
    return load_recipe(spec)


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    return tmp_path / "train.py"


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_trial_has_the_scripts_own_losses(accumulate, script, unwatched):
    expected = [float(line) for line in unwatched(script).split()]
    assert run_job(Job(spec_of(script, accumulate=accumulate))).losses == pytest.approx(expected, rel=1e-5)


HELD = {
    "lambda": "up = self.up; self.body = lambda x: up(x).tanh()",
    "log": "self.log, self.lock = open('log', 'w'), threading.Lock(); self.body = self.logged",
    "scripted": "self.body = lambda x, up=self.up: squash(up(x))",
    "parametrised": "self.body = nn.utils.parametrizations.weight_norm(self.up)",
    "imported": "self.body = helpers.Doubled(self.up); helpers.SETTINGS['factor'] = 3",
    "patched": "nn.Tanh.forward = lambda _, x: x.sin(); self.body = nn.Sequential(self.up, nn.Tanh())",
    "operator": "self.body = lambda x, up=self.up, op=torch.ops.aten.tanh: op(up(x))",
    "global": "self.body = lambda x: model.up(x)",
}
HOLDER = """
    import sys, threading, torch, helpers
    from torch import nn
    @torch.jit.script
    def squash(x):
        return x * x.sigmoid()
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.Linear(4, 4)
            {}
        def logged(self, x):
            with self.lock:
                print(x.shape, file=self.log)
            return self.up(x)
        def forward(self, x):
            return self.body(x)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(4):
        loss = model(torch.randn(8, 4)).square().mean()
        optimizer.zero_grad(); loss.backward(); optimizer.step()
        print("LOSS", loss.item())
    """
HELPERS = """
    import torch
    torch.manual_seed(0)
    SETTINGS = {"factor": 2}
    class Doubled(torch.nn.Sequential):
        def forward(self, x):
            return SETTINGS["factor"] * super().forward(x)
    """


@pytest.mark.slow
def test_what_a_model_holds_reaches_the_trials(orchestrate):
    orchestrate.write("helpers.py", HELPERS)
    names = [name for name in HELD if name != "global"]
    for name in HELD:
        orchestrate.write(f"with_{name}.py", HOLDER.format(HELD[name]))
    orchestrate.write("all.yaml", f"sweep: {{recipe: {[f'script:with_{name}.py' for name in names]}}}")
    orchestrate("sweep", "all.yaml", "train.steps=4", "--out", "out", "--address", "none")
    trials = orchestrate.report("out")["trials"]
    assert len(trials) == len(names)
    for trial in trials:
        script = trial["recipe"].removeprefix("script:")
        printed = subprocess.check_output([sys.executable, script], cwd=orchestrate.folder, text=True)
        assert trial["losses"] == pytest.approx([float(word) for word in printed.split()[1::2]]), script
    assert "global variable" in orchestrate("check", "script:with_global.py", expect=2).stderr


@pytest.mark.slow
def test_a_script_that_gives_other_batches_now_is_not_judged_by_a_stored_twin(orchestrate):
    orchestrate.write("train.py", SCRIPT.replace("manual_seed(0)", "seed()"))
    for precision in ("fp32", "fp32,fp16-mixed"):
        orchestrate("check", "script:train.py", f"precision={precision}", "train.steps=3", "--out", "out")
    fp32, fp16 = orchestrate.report("out")["trials"]
    assert fp16["losses"][0] == pytest.approx(fp32["losses"][0], rel=1e-3)


def test_an_update_by_hand_becomes_sgd():
    recipe = take_over(spec_of("loops.py", "by_hand"))
    (group,) = recipe.optimizer(recipe.build())[0].param_groups
    assert (group["lr"], recipe.script.clip_norm()) == (pytest.approx(0.1, rel=1e-3), 0.5)


@pytest.mark.parametrize("shape", ["scaled", "own_autocast", "half_weights", "compiled_function"])
def test_the_trials_precision_replaces_the_scripts(shape):
    def fault(precision):
        measured = run_job(
            Job(spec_of("loops.py", shape, "--loud-from", "3", precision=precision, loss_scale=64.0))
        )
        assert measured.status != "error", measured.traceback
        return measured.fault and (measured.fault.module, measured.fault.step)

    assert [fault(mode) for mode in ("fp32", "bf16-true", "fp16-mixed")] == [None, None, ("energy", 3)]


def test_a_cast_to_another_tensors_dtype_follows_the_trial():
    bf16, fp32 = (
        run_job(Job(spec_of("frameworks.py", "lightning", precision=p))) for p in ("bf16-mixed", "fp32")
    )
    assert (bf16.fault.module, bf16.fault.step, fp32.status) == ("squash", 4, "finished")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["loops.py", "with_closure"], "runs the model again"),
        (["loops.py", "with_hook"], "such as a hook"),
        (["loops.py", "plain", "--steps", "0"], "no backward pass"),
        (["loops.py", "no_such_shape"], "KeyError"),
        (["loops.py"], "arguments go after"),
        (["ranks.py", "ddp"], "torchrun"),
    ],
)
def test_what_cannot_be_taken_over_is_refused_with_the_reason(arguments, reason):
    with pytest.raises(InputError, match=f"{reason}.*orchestrate init"):
        take_over(spec_of(*arguments))


@pytest.mark.parametrize(
    ("text", "is_script"),
    [
        (SCRIPT, True),
        ("from library import run\nif __name__ == '__main__':\n    run()", True),
        (
            "def build(): ...\ndef batches(): ...\ndef loss(m, b): ...\nif __debug__: m.backward()",
            False,
        ),
        ("from other import build, batches, cost as loss\nprint('hello')", False),
        ("def build(): ...\ndef batches(): ...\nprint('a recipe that lacks its loss')", False),
    ],
)
def test_a_script_is_told_from_a_recipe(text, is_script, tmp_path):
    (tmp_path / "file.py").write_text(textwrap.dedent(text))
    assert looks_like_a_script(tmp_path / "file.py") == is_script
