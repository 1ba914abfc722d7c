"""Custom functions, and a stand-in for flash-attn, which refuses fp32 in the words of its release 2.8."""

import pytest


def state_of(check, trial):
    return next(each.get("reason") or each["state"] for each in trial["checks"] if each["name"] == check)


def test_a_function_with_a_setup_context_is_replayed_with_its_own_backward(watched):
    trial = watched("odd_kernels.py", "function").trial
    assert (trial["verdict"], state_of("gradients", trial)) == ("stable", "passed")


@pytest.mark.parametrize("case", ["autocast", "half"])
def test_a_model_whose_attention_refuses_fp32_gets_its_gradient_check(case, watched, unwatched):
    ran = watched("odd_kernels.py", case)
    trial = ran.trial
    assert ran.out == unwatched("odd_kernels.py", case)
    assert (trial["verdict"], state_of("gradients", trial)) == ("stable", "passed")
    assert any("blocks.0 and its like refuse fp32" in warning for warning in trial["warnings"])


def test_a_silent_fault_beside_such_attention_is_found(watched):
    trial = watched("odd_kernels.py", "coarse").trial
    assert (trial["verdict"], trial["fault"]["module"]) == ("degraded", "gate")


def test_an_overflow_beside_such_attention_is_healed(watched):
    ran = watched("odd_kernels.py", "autocast", "3", on_fault="heal")
    trial = ran.trial
    assert (trial["fault"]["kind"], trial["fault"]["module"]) == ("overflow", "gate")
    assert trial["fix"]["fp32_modules"] == ["gate"] and "nan" not in ran.out
