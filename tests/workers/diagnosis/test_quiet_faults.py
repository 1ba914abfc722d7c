"""Faults outside the modules' own ops, those that leave the training loss alone, and their fixes."""

import json
import linecache
import runpy
from pathlib import Path

import pytest
import torch

from orchestrator import apply_plan
from orchestrator.workers.schema.spec import Spec, Train, Wrap

MODELS = Path(__file__).with_name("quiet_models.py")
RECIPES = runpy.run_path(str(MODELS))
# The mode, then the kind, module and a word of the line or the message, then the fix.
CASES = {
    "SlowAverage": ("bf16-master", "stalled", "1", "1.level", 'fp32_buffers=["1.level"]'),
    "MeanTeacher": ("bf16-master", "stalled", "teacher", "teacher.", "fp32_buffers=[teacher.0.weight,"),
    "Timestamps": ("bf16-master", "drift", "", '"seconds"', "fp32_inputs=[seconds]"),
    "LateTimestamps": ("fp16-master", "overflow", "", '"seconds"', "fp32_inputs=[seconds]"),
    "SquaresInTheLoss": ("fp16-mixed", "overflow", "", "errors[None] @", "fp32_loss=true"),
    "CustomBackward": ("bf16-mixed", "dtype_mismatch", "1", "gradient @ weight.T", 'fp32_modules=["1"]'),
    "Recipe": ("bf16-true", "stalled", None, "once", "train.optimizer=adamw-kahan"),
}


def line_of(source):
    return linecache.getline(str(MODELS), int(source.rpartition(":")[2])) if source else ""


@pytest.fixture(scope="module")
def fixed(module_orchestrate):
    first, *others = ({"recipe": f"{MODELS}:{name}", "precision": case[0]} for name, case in CASES.items())
    config = {"sweep": first | {"include": others}, "train": {"steps": 12, "loss_scale": 64}}
    module_orchestrate.write("quiet.yaml", json.dumps(config))
    module_orchestrate("sweep", "quiet.yaml", "--out", "out", "--address", "none")
    module_orchestrate("fix", "out")
    trials = module_orchestrate.report("out")["trials"]
    return {trial["recipe"].rpartition(":")[2]: trial for trial in trials if trial["twin"]}


@pytest.mark.parametrize("name", CASES)
def test_the_fault_is_placed_and_cured_in_the_same_mode(fixed, name):
    precision, kind, module, words, override = CASES[name]
    fault, fix = fixed[name]["fault"] or fixed[name]["outlook"], fixed[name]["fix"]
    assert fault["kind"] == kind
    assert module is None or fault["module"].partition(".")[0] == module
    assert words in fault["message"].lower() + line_of(fault.get("source"))
    assert (fix["verified"], fix["precision"], len(fix["overrides"])) == (True, precision, 1)
    assert fix["overrides"][0].startswith(override)


@pytest.fixture
def planned(fixed, module_orchestrate):
    def apply(name):
        torch.manual_seed(0)
        recipe = RECIPES[name]()
        exact, batch = recipe.build(), next(recipe.batches())
        model = recipe.build()
        model.load_state_dict(exact.state_dict())
        apply_plan(model, module_orchestrate.folder / "out" / fixed[name]["fix"]["plan"])
        return recipe, model, exact, batch

    return apply


def test_a_plan_keeps_a_buffer_moving_in_ones_own_loop(planned):
    recipe, model, exact, batch = planned("SlowAverage")
    for each in (model, exact) * 5:
        recipe.loss(each, batch)
    assert model[0].weight.dtype is torch.bfloat16
    assert model[1].level.tolist() == pytest.approx(exact[1].level.tolist(), abs=1e-4)


def test_a_plan_lets_an_input_reach_the_model_whole(planned):
    _, model, exact, batch = planned("Timestamps")
    assert model.head.weight.dtype is torch.bfloat16
    assert torch.allclose(model(batch["seconds"]).float(), exact(batch["seconds"]), atol=0.02)


def test_a_plan_for_the_loss_says_which_line_to_change(planned):
    with pytest.warns(UserWarning, match="out of the `with torch.autocast"):
        recipe, model, exact, batch = planned("SquaresInTheLoss")
    seen = []
    model[0].register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    assert recipe.loss(model, batch).item() == pytest.approx(recipe.loss(exact, batch).item(), rel=1e-2)
    assert seen == [torch.float16]


def spec_of(name, precision, wrap=None, **train):
    size = 2 if wrap and wrap.shard != "none" else 1
    return Spec(f"{MODELS}:{name}", precision, wrap or Wrap(), size, train=Train(**{"steps": 12} | train))


@pytest.mark.parametrize(
    ("name", "precision", "steps"),
    [("FastAverage", "bf16-master", 30), ("SpareHead", "fp32", 4), ("FromAHalfCheckpoint", "bf16-mixed", 12)],
)
def test_a_healthy_look_alike_raises_no_alarm(train_and_judge, name, precision, steps):
    judgement, measured = train_and_judge(spec_of(name, precision, steps=steps))
    assert (judgement.verdict, measured.warnings, measured.findings) == ("stable", [], []), judgement


def test_the_lag_of_a_half_checkpoint_is_told_and_does_fade(train_and_judge):
    short, _ = train_and_judge(spec_of("FromAHalfCheckpoint", "bf16-mixed"))
    assert short.gap.value > 5 * short.gap.tolerance and "lag" in short.reason
    long, _ = train_and_judge(spec_of("FromAHalfCheckpoint", "bf16-mixed", steps=200))
    assert long.gap.value < short.gap.value / 5


@pytest.mark.slow
def test_a_module_that_first_runs_late_is_replayed_from_its_own_state(run_on_ranks, faithful):
    measured = faithful(run_on_ranks(spec_of("RunsLate", "fp32", Wrap(shard="ddp"), steps=52)))
    assert measured.gradient_checks[-1].step == 50


def test_a_held_out_loss_that_parts_from_the_twins_is_a_fault(train_and_judge):
    judgement, _ = train_and_judge(spec_of("WorseHeldOut", "bf16-master", steps=40, validate_every=10))
    assert (judgement.verdict, judgement.fault.op) == ("degraded", "validation")
    assert judgement.gap.value < judgement.gap.tolerance
    assert train_and_judge(spec_of("WorseHeldOut", "bf16-master", steps=40))[0].verdict == "stable"


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_weights_that_are_used_but_get_no_gradient_are_named(train_and_judge):
    (found,) = train_and_judge(spec_of("CutOff", "fp32", steps=2))[1].findings
    assert (found.kind, found.module, found.severity) == ("untrained", "1.inner", "fault")


def test_a_collective_that_passes_no_gradient_is_named_by_its_line(run_on_ranks, faithful):
    fault = (
        run_on_ranks(spec_of("Gathered", "fp32", Wrap(shard="ddp"), steps=2)).gradient_checks[0].wrap_fault
    )
    assert (fault.kind, fault.module, fault.op) == ("shard_mismatch", "", "all_gather")
    assert "dist.all_gather(" in line_of(fault.source) and "0.50 times" in fault.message
    faithful(run_on_ranks(spec_of("GatheredWithGradients", "fp32", Wrap(shard="ddp"), steps=2)))


def test_a_buffer_that_ddp_takes_from_rank_0_alone_gets_a_warning(run_on_ranks):
    measured = run_on_ranks(spec_of("FastAverage", "fp32", Wrap(shard="ddp"), steps=2))
    assert any("buffer 1.level" in warning for warning in measured.warnings)
