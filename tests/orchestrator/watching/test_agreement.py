"""Each model with a known answer gets it both as a trial and in a plain loop that is watched."""

import json
import runpy
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import orchestrator
from orchestrator.workers.emulation import emulate_cuda
from orchestrator.workers.precision.policy import Policy
from orchestrator.workers.schema.records import BUFFER, INPUT
from orchestrator.workers.schema.spec import Spec, Train
from orchestrator.workers.training import assembly, batches
from tests.workers.diagnosis.conftest import _judged

TESTS = Path(__file__).parents[2]
PLANTED = TESTS / "workers/diagnosis/faulty_models.py"


def known_cases():
    """A wrap's own faults need a trial. A loop with master weights is one that holds 16-bit weights."""
    for case in runpy.run_path(str(PLANTED))["Recipe"].__subclasses__():
        if not case.checkpoint:
            spec = Spec(f"{PLANTED}:{case.__name__}", case.precision, train=Train(steps=8, loss_scale=256.0))
            yield pytest.param(spec, {}, id=case.__name__)
    for answers in sorted(TESTS.parent.parent.glob("shared/*cases/expected.json")):
        for name, case in json.loads(answers.read_text()).items() if "fp8" not in str(answers) else ():
            steps = 400 if "overrides" in case else 60
            spec = Spec(str(answers.with_name(f"{name}.py")), case["precision"], train=Train(steps=steps))
            if case["wrap"] == "none" or case["verdict"] == ["stable"]:
                yield pytest.param(spec, case, id=name)


def watched_loop(spec, out):
    """With the trial's weights and batches, and a GPU's numerics."""
    recipe, policy = assembly.load_recipe(spec), Policy.of(spec, torch.device("cpu"))
    model, stream = assembly.build(recipe, spec), batches.BatchStream(recipe, spec)
    model.to(policy.weights)
    masters = policy.mode.master_weights
    adamw = orchestrator.AdamWKahan if masters else torch.optim.AdamW
    optimizer = (not masters and recipe.optimizer(model)) or adamw(model.parameters(), spec.train.lr)
    scaler = torch.amp.GradScaler(
        "cpu", spec.train.loss_scale, enabled=policy.mode.scale_loss and not masters
    )
    numerics = emulate_cuda(half_kernels=spec.precision != "fp32")
    with numerics, suppress(RuntimeError, ValueError), orchestrator.watch(model, out=out):
        for _ in range(spec.train.steps):
            batch = policy.place(next(stream))
            with torch.autocast("cpu", policy.compute, enabled=bool(policy.mode.autocast)):
                loss = recipe.loss(model, batch)
            scaler.scale(loss.float()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return orchestrator.load(out).trials[0]


@pytest.mark.parametrize(("spec", "answer"), list(known_cases()))
def test_a_trial_and_a_watched_loop_agree_on_kind_module_and_line(spec, answer, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    (judgement, measured), run = _judged(spec), watched_loop(spec, tmp_path)
    fault = judgement.fault
    assert "verdict" not in answer or judgement.verdict in answer["verdict"]
    assert "kind" not in answer or fault.kind in answer["kind"]
    assert "module" not in answer or f"{fault.module}.".startswith(f"{answer['module']}.")
    assert "line" not in answer or fault.source == f"{Path(spec.recipe).name}:{answer['line']}"
    if fault and (fault.op == INPUT or (fault.op, fault.phase) == (BUFFER, "optimizer")):
        assert run.fault is None
        pytest.xfail("only a twin shows a cast before the model, or an average outside its forward pass")
    expected = judgement.fault and (judgement.fault.kind, judgement.fault.module, judgement.fault.source)
    assert (run.fault and (run.fault.kind, run.fault.module, run.fault.source)) == expected, run.reason
    assert set(measured.warnings) <= set(run.warnings) or run.fault
