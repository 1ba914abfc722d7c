"""Faults that are easy to miss or to misplace, and the healthy models that look like them."""

import json
import math
import runpy
from pathlib import Path

import pytest
import torch

from orchestrator.workers.diagnosis.replay import gradient_error
from orchestrator.workers.runtime.tensors import relative_error, rounding_error
from orchestrator.workers.schema.spec import Spec, Train, Wrap

MODELS = Path(__file__).with_name("subtle_models.py")
RECIPES = runpy.run_path(str(MODELS))


def spec_of(name, precision, steps, seed=0):
    return Spec(f"{MODELS}:{name}", precision, seed=seed, train=Train(steps=steps, loss_scale=256.0))


def plain_gradients(name, dtype=torch.float32, steps=1):
    """Each step's, from a loop in plain PyTorch."""
    torch.manual_seed(0)
    recipe = RECIPES[name]()
    model, batches = recipe.build().to(dtype), recipe.batches()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        recipe.loss(model, [tensor.to(dtype) for tensor in next(batches)]).backward()
        yield {key: p.grad.float().clone() for key, p in model.named_parameters() if p.grad is not None}
        optimizer.step()


@pytest.mark.parametrize(
    ("name", "precision", "module", "op"),
    [
        ("PositionsInAProduct", "bf16-mixed", "angles", "matmul"),
        ("PositionsCast", "bf16-true", "angles", "type_as"),
        ("FractionsCast", "bf16-true", "angles", "to"),
        ("OffsetBeforeANorm", "bf16-mixed", "1.0", "add"),
        ("BestOfRoundedScores", "bf16-master", "", "add"),
    ],
)
def test_the_op_that_lost_the_digits_is_named(train_and_judge, name, precision, module, op):
    judgement, _ = train_and_judge(spec_of(name, precision, 4))
    fault = judgement.fault
    assert (judgement.verdict, fault.kind) == ("degraded", "drift")
    assert (fault.module, fault.op, fault.step) == (module, op, 0)


@pytest.mark.parametrize(
    ("name", "precision", "steps"),
    [
        ("PositionsKeptWide", "bf16-mixed", 4),
        ("EarlyPositions", "bf16-true", 4),
        ("OneFactorZero", "fp32", 1),
        ("ZeroGate", "fp32", 1),
        ("ActiveLater", "fp32", 6),
        ("Underflowing", "fp16-master", 4),
        ("IdleExpert", "bf16-mixed", 4),
        ("KeyBiasAndSpareRows", "bf16-master", 4),
        ("Rebound", "bf16-mixed", 12),
        ("ReboundFast", "bf16-mixed", 12),
        ("ReboundWide", "bf16-master", 12),
        ("LatestValue", "bf16-master", 12),
    ],
)
def test_a_healthy_look_alike_raises_no_alarm(train_and_judge, name, precision, steps):
    judgement, measured = train_and_judge(spec_of(name, precision, steps))
    assert (judgement.verdict, measured.warnings, measured.findings) == ("stable", [], []), judgement


@pytest.mark.parametrize("name", ["Rounded", "BothFactorsZero", "NeverActive", "OneOfAStackRounded"])
def test_weights_whose_gradient_is_always_zeros_are_named(train_and_judge, name):
    steps = list(plain_gradients(name, steps=50))
    first, *others = [key for key in steps[0] if not any(gradients[key].any() for gradients in steps)]
    (found,) = train_and_judge(spec_of(name, "bf16-mixed", 4))[1].findings
    assert found.message.startswith(f"{first} and {len(others)} more" if others else f"{first} is")
    assert "all zeros" in found.message


@pytest.mark.parametrize("name", [name for name in RECIPES if name.startswith(("BestBy", "BestFor"))])
def test_a_near_tie_in_the_loss_is_no_fault(train_and_judge, name):
    for seed in range(3):
        judgement, measured = train_and_judge(spec_of(name, "bf16-master", 4, seed))
        assert judgement.verdict == "stable", judgement
        assert measured.gradient_checks[0].error < 0.05


def test_those_near_ties_do_change_the_gradients():
    (narrow,), (exact,) = plain_gradients("BestByAmin", torch.bfloat16), plain_gradients("BestByAmin")
    assert gradient_error(narrow, exact) > 0.1


REBOUND = {
    "Rebound": "bf16-master",
    "TakesTheActivationsDtype": "bf16-mixed",
    "NeverRegistered": "bf16-master",
    "MadeAtTheFirstBatch": "bf16-master",
}


def test_a_rebound_buffer_that_is_stuck_is_found_and_cured(orchestrate):
    first, *others = ({"recipe": f"{MODELS}:{name}", "precision": mode} for name, mode in REBOUND.items())
    orchestrate.write("c.yaml", json.dumps({"sweep": first | {"include": others}, "train": {"steps": 12}}))
    orchestrate("sweep", "c.yaml", "--out", "out", "--address", "none")
    orchestrate("fix", "out")
    trials = [trial for trial in orchestrate.report("out")["trials"] if trial["twin"]]
    assert len(trials) == len(REBOUND)
    for trial in trials:
        fault, fix = trial["fault"], trial["fix"]
        assert (trial["verdict"], fault["kind"], fault["module"]) == ("degraded", "stalled", "1")
        assert (fix["verified"], fix["precision"]) == (True, trial["precision"]), fix


@pytest.mark.parametrize(
    ("name", "differs"), [("CountsItsRows", True), ("MarksItsRows", True), ("CountsItsSteps", False)]
)
def test_a_whole_number_buffer_gets_a_warning_if_ranks_differ(run_on_ranks, name, differs):
    measured = run_on_ranks(Spec(f"{MODELS}:{name}", "fp32", Wrap(shard="ddp"), 2, train=Train(steps=2)))
    warnings = [warning for warning in measured.warnings if "only rank 0's is kept" in warning]
    assert ["buffer 1.seen" in warning for warning in warnings] == ([True] if differs else [])


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([1e3, 1e3], [0.0, 0.0]), ([1.0], [1.0, 1.0]), ([1.0, math.nan], [1.0, 1.0]), ([1.0], [math.inf])],
)
def test_tensors_that_differ_are_wholly_wrong_but_tell_nothing_of_rounding(actual, expected):
    assert relative_error(torch.tensor(actual), torch.tensor(expected)) == 1
    assert rounding_error(torch.tensor(actual), torch.tensor(expected)) == 0


def test_masks_and_noise_on_zeros_are_no_error():
    actual = torch.tensor([3.0, 4.5, -65504.0, -math.inf, math.inf, math.nan])
    expected = torch.tensor([3.0, 4.0, -3e38, -1e9, math.inf, math.nan])
    assert relative_error(actual, expected) == pytest.approx(0.5 / 5)
    assert relative_error(torch.full((4,), 1e-9), torch.zeros(4), noise=1e-6) == 0
