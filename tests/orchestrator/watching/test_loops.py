"""Loops of many shapes under `orchestrate watch`. The faults are planted, so the answers are known."""

import json

import pytest
import torch
from safetensors.torch import load_file

SHAPES = [
    "plain",
    "scaled",
    "fused",
    "two_optimizers",
    "adversarial",
    "by_hand",
    "with_autograd_grad",
    "with_closure",
    "calling_forward",
    "checkpointed",
    "own_autocast",
    "regularised",
    "with_custom_function",
    "with_hook",
    "with_gradient_penalty",
    "passing_over",
    "half_weights",
    "compiled",
    "compiled_function",
]
LOUD = ("--loud-from", "7")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("shape", [*SHAPES, "settling_scale", "accelerated"])
def test_a_healthy_run_keeps_its_bits_and_raises_no_alarm(shape, watched, unwatched):
    ran = watched("loops.py", shape)
    assert (ran.code, ran.out) == (0, unwatched("loops.py", shape))
    trial = ran.trial
    assert (trial["verdict"], trial["fault"], trial["warnings"], trial["steps"]) == ("stable", None, [], 12)
    assert (trial["metrics"]["skipped_steps"] > 0) == (shape == "settling_scale")
    if shape != "with_hook":
        assert 0 < trial["metrics"]["gradient_error"] < 0.1


@pytest.mark.parametrize("shape", SHAPES)
def test_an_overflow_is_located_and_healed(shape, watched, line_of):
    ran = watched("loops.py", shape, *LOUD, on_fault="heal")
    module = "maker.energy" if shape == "adversarial" else "energy"
    trial = ran.trial
    fault = [trial["fault"][key] for key in ("kind", "module", "op", "source", "step")]
    assert fault == ["overflow", module, "mul", line_of("loops.py", "# overflows"), 7]
    assert (ran.code, ran.out.split()[0], trial["steps"]) == (0, "finite", 12)
    assert trial["fix"]["fp32_modules"] == [module] and trial["metrics"]["skipped_steps"] == 1


def test_looking_into_a_fault_changes_no_bit(watched, unwatched):
    ran = watched("loops.py", "scaled", *LOUD)
    assert ran.out == unwatched("loops.py", "scaled", *LOUD) and ran.trial["verdict"] == "broken"


def test_the_loss_is_recorded_unscaled_and_summed_over_micro_batches(watched):
    trial = watched("loops.py", "scaled").trial
    assert 1.0 < trial["losses"][0] < 2.0  # about log(4)
    assert (
        trial["per_step"]["loss_scale"][0] == 256 and trial["per_step"]["grad_norm"][0] > 0.5
    )  # before clipping
    assert trial["precision"] == "fp16-mixed" and not trial["emulated"]


def test_stop_ends_the_run_and_its_folder_explains_and_fixes_it(watched):
    ran = watched("loops.py", "scaled", *LOUD, on_fault="stop")
    assert (ran.code, ran.out) == (3, "")
    assert "overflow in energy" in ran.then("explain").out
    fixed = ran.then("fix")
    assert fixed.code == 0 and "Not verified on any other step" in " ".join(fixed.out.split())
    assert json.loads((ran.folder / ran.trial["fix"]["plan"]).read_text())["fp32_modules"] == ["energy"]
    assert "energy" in ran.then("export", "--to", "torch").out
    assert "energy" in ran.then("report", "--format", "html").out


def test_the_saved_step_overflows_again_in_plain_torch(watched):
    step = watched("loops.py", "plain", *LOUD).folder / "step"
    weights, batch = load_file(step / "weights.safetensors"), load_file(step / "batch.safetensors")
    hidden = torch.nn.functional.linear(batch["7.0"], weights["stem.weight"], weights["stem.bias"]).half()
    assert hidden.isfinite().all() and (hidden * hidden).isinf().any()
    assert weights["norm.running_mean"].isfinite().all()
    state = torch.load(step / "state.pt", weights_only=True)
    assert state["step"] == 7 and state["random"][7]["torch"].shape == torch.get_rng_state().shape


def test_a_fault_in_the_loss_has_its_line_and_no_module(watched, line_of):
    ran = watched("loops.py", "overflowing_loss", *LOUD, on_fault="heal")
    fault = ran.trial["fault"]
    assert (fault["kind"], fault["module"], fault["op"]) == ("overflow", "", "mul")
    assert fault["source"] == line_of("loops.py", "# overflows outside the model")
    assert ran.out.startswith("finite") and ran.trial["metrics"]["skipped_steps"] == 1


@pytest.mark.parametrize(("shape", "rows"), [("nan_rows", "rows 2, 5"), ("impossible_target", "row 6")])
def test_bad_data_is_named_by_row_and_batch_and_passed_over(shape, rows, watched):
    ran = watched("loops.py", shape, on_fault="heal")
    trial = ran.trial
    assert (trial["verdict"], trial["fault"]["module"], trial["fix"]) == ("inconclusive", "", None)
    assert f"Bad data in {rows} of batch 7:" in trial["fault"]["message"]
    assert ran.out.startswith("finite") and trial["metrics"]["skipped_steps"] == 1


def test_divergence_is_not_called_bad_data(watched):
    trial = watched("loops.py", "diverging").trial
    assert (trial["verdict"], trial["fault"]["kind"]) == ("inconclusive", "diverged")


def test_a_script_that_quits_at_its_nan_keeps_its_code_and_gets_its_answer(watched):
    ran = watched("loops.py", "quitting", *LOUD)
    assert (ran.code, ran.trial["fault"]["module"], ran.trial["fault"]["step"]) == (7, "energy", 7)


def test_an_error_that_a_nan_causes_is_traced_to_the_nan(watched):
    ran = watched("loops.py", "refusing", *LOUD)
    assert (ran.code, ran.trial["fault"]["module"], ran.trial["fault"]["step"]) == (1, "energy", 7)


@pytest.mark.parametrize("on_fault", ["continue", "heal"])
def test_gradients_that_are_finite_but_wrong_are_found_at_the_first_step(on_fault, watched):
    trial = watched("loops.py", "silently_wrong", on_fault=on_fault).trial
    assert (trial["verdict"], trial["fault"]["module"], trial["fault"]["step"]) == ("degraded", "1", 0)
    assert trial["fix"]["fp32_modules"] == ["1"]
