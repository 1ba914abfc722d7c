"""Expected values are the loop's own account."""

import json
import math
import sys

import pytest


@pytest.fixture(autouse=True)
def forget_the_stand_in(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in [name for name in sys.modules if name.startswith("deepspeed")]:
        del sys.modules[name]


def test_each_update_of_the_engine_is_one_step_with_its_loss_and_norm(watched, unwatched):
    ran = watched("zero.py")
    own, trial = json.loads(ran.out), ran.trial
    assert ran.out == unwatched("zero.py")
    assert (trial["verdict"], trial["precision"], trial["findings"]) == ("stable", "fp16-master", [])
    assert trial["losses"] == pytest.approx(own["losses"])
    assert list(map(float, trial["per_step"]["grad_norm"])) == pytest.approx(own["norms"])
    assert trial["per_step"]["applied"] == list(map(math.isfinite, own["norms"]))
    assert 0 < trial["metrics"]["skipped_steps"] < trial["steps"] == 8
    checks = {check["name"]: check for check in trial["checks"]}
    assert checks["gradients"]["state"] == "passed" and "DeepSpeed" in checks["untrained"]["reason"]


def test_a_fault_is_located_in_the_model_and_healing_is_declined(watched, unwatched):
    ran = watched("zero.py", "loud", on_fault="heal")
    assert (ran.code, ran.out) == (0, unwatched("zero.py", "loud"))
    fault = ran.trial["fault"]
    assert (fault["kind"], fault["module"], fault["step"]) == ("overflow", "0", 6)
    assert any("not healed" in warning for warning in ran.trial["warnings"])
