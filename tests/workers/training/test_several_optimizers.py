"""Several optimizers and a recipe's own scheduler, against loops written by hand."""

import runpy
from itertools import cycle, islice
from pathlib import Path

import pytest
import torch

SHAPES = runpy.run_path(str(Path(__file__).parents[1] / "shapes.py"))


def start(name, steps):
    recipe = SHAPES[name]()
    torch.manual_seed(0)
    model = recipe.build()
    return recipe, model, recipe.optimizer(model), islice(cycle(recipe.batches()), steps)


@pytest.mark.parametrize("preset", ["none", "fairscale-oss"])
def test_muon_beside_adamw_follows_the_recipes_schedulers(preset, make_spec, shape, run_on_ranks):
    recipe, model, optimizers, data = start("TwoOptimizers", 5)
    schedulers, losses = [recipe.scheduler(optimizer) for optimizer in optimizers], []
    for batch in data:
        loss = recipe.loss(model, batch)
        loss.backward()
        for stepped in (*optimizers, *schedulers):
            stepped.step()
        model.zero_grad()
        losses.append(loss.item())
    measured = run_on_ranks(make_spec(shape("TwoOptimizers"), "fp32", preset, train={"steps": 5}))
    assert measured.learning_rates == pytest.approx([0.02, 0.02, 0.01, 0.01, 0.005])
    assert measured.losses == pytest.approx(losses, abs=1e-3)  # Muon computes in bf16


def test_a_schedule_in_the_config_takes_the_schedulers_place_and_says_so(make_spec, shape, run_on_ranks):
    train = {"warmup_steps": 2, "optimizer": "adamw-kahan"}
    measured = run_on_ranks(make_spec(shape("TwoOptimizers"), train=train))
    assert measured.learning_rates == pytest.approx([0.01, 0.02, 0.02])
    assert "scheduler() is not used" in measured.warnings[0]


@pytest.mark.parametrize("preset", ["ddp", "fsdp-checkpoint", "fairscale-oss", "fairscale-fsdp"])
def test_each_optimizer_of_a_gan_gets_the_gradient_of_its_own_loss(
    preset, make_spec, shape, run_on_ranks, faithful
):
    recipe, model, optimizers, data = start("Adversarial", 4)
    sums = []
    for batch in data:
        losses = [recipe.loss(model, batch, index) for index in (0, 1)]
        for loss, optimizer in zip(losses, optimizers, strict=True):
            loss.backward(inputs=optimizer.param_groups[0]["params"])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        sums.append(sum(losses).item())
    spec = make_spec(shape("Adversarial"), "fp32", preset, train={"steps": 4, "accumulate": 2})
    measured = faithful(run_on_ranks(spec))
    assert measured.losses == pytest.approx(sums, abs=1e-5)
    assert measured.warnings == []


@pytest.mark.parametrize(("name", "precision"), [("TwoOptimizers", "fp32"), ("Adversarial", "bf16-master")])
def test_they_resume_bit_for_bit(name, precision, make_spec, shape, run_on_ranks, tmp_path):
    spec = make_spec(shape(name), precision, train={"steps": 7, "checkpoint_every": 3})
    through = run_on_ranks(spec, tmp_path)
    (tmp_path / "step-000000006-rank-0.pt").unlink()
    resumed = run_on_ranks(spec, tmp_path)
    assert resumed.resumed_at == 3
    assert (resumed.losses, resumed.learning_rates) == (through.losses, through.learning_rates)


def test_an_optimizer_that_needs_a_closure_is_refused_before_training(make_spec, shape, run_on_ranks):
    measured = run_on_ranks(make_spec(shape("NeedsClosure")))
    assert (measured.bad_input, measured.losses) == (True, [])
    assert "LBFGS needs a closure" in measured.reason


def trained_with(scheduler, tmp_path, make_spec):
    (tmp_path / "scheduled.py").write_text(
        "import torch\n"
        "from torch.optim.lr_scheduler import *\n"
        "def build(): return torch.nn.Linear(4, 1)\n"
        "def batches(): return [torch.ones(8, 4)]\n"
        "def loss(model, batch): return model(batch).square().mean()\n"
        f"def scheduler{scheduler}\n"
    )
    return make_spec(tmp_path / "scheduled.py")


@pytest.mark.parametrize(
    ("scheduler", "decay", "warning"),
    [
        ("(optimiser): return ExponentialLR(optimiser, 0.5)", 0.5, None),
        ("(config, o, gamma=0.5): return ExponentialLR(o, gamma)", 0.5, None),
        ("(): return torch.linspace(0, 1, 10)", 1, None),
        ("(config): return torch.linspace(0, 1, 10)", 1, None),
        ("(t): return 1 - t", 1, "it raised TypeError"),
        ("(steps): return {'steps': steps}", 1, "it gave a dict"),
        ("(o, total): return LinearLR(o, total_iters=total)", 1, "'total'"),
    ],
)
def test_a_scheduler_is_known_by_what_it_returns(
    scheduler, decay, warning, tmp_path, make_spec, run_on_ranks
):
    measured = run_on_ranks(trained_with(scheduler, tmp_path, make_spec))
    assert measured.learning_rates == pytest.approx([1e-3 * decay**step for step in range(3)])
    assert [warning in text for text in measured.warnings if "scheduler" in text] == (
        [True] if warning else []
    )


@pytest.mark.parametrize(
    ("scheduler", "reason"),
    [("(o): return ReduceLROnPlateau(o)", "no step()"), ("(optimizer): return 1 / 0", "ZeroDivisionError")],
)
def test_a_rate_schedule_that_cannot_run_is_an_error(scheduler, reason, tmp_path, make_spec, run_on_ranks):
    measured = run_on_ranks(trained_with(scheduler, tmp_path, make_spec))
    assert measured.status == "error" and reason in measured.reason
