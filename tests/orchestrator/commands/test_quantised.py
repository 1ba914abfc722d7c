"""The 8-bit modes, from a sweep to the fix and what is taken home."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PLANTED = Path(__file__).parents[2] / "workers" / "quantised" / "planted.py"
ORACLES = os.environ.get("ORCHESTRATE_ORACLES", "")


@pytest.fixture(scope="module")
def trials(module_orchestrate):
    recipe = module_orchestrate.write("planted.py", PLANTED.read_text())
    outlier = ["model.kind=token", "model.index=3", "model.size=1e7", "model.at=1", "train.steps=10"]
    module_orchestrate("check", recipe.name, "precision=fp8-tensorwise", *outlier, "--out", "out", expect=3)
    module_orchestrate("fix", "out")
    return {trial["precision"]: trial for trial in module_orchestrate.report("out")["trials"]}


def test_the_twin_is_bf16_mixed_and_has_a_verdict_of_its_own(trials):
    assert trials["fp8-tensorwise"]["twin"] == trials["bf16-mixed"]["id"]
    assert (trials["bf16-mixed"]["twin"], trials["bf16-mixed"]["verdict"]) == (trials["fp32"]["id"], "stable")


def test_the_layer_product_and_token_are_named_and_one_layer_cures_it(trials, module_orchestrate):
    trial = trials["fp8-tensorwise"]
    assert [trial["fault"][key] for key in ("kind", "module", "op")] == [
        "underflow",
        "blocks.1.up",
        "forward product",
    ]
    assert trial["quantised"]["left_out"] == {"head": "the output head"}
    assert trial["fix"]["verified"] and trial["fix"]["bf16_modules"] == ["blocks.1.up"]
    plan = json.loads((module_orchestrate.folder / "out" / trial["fix"]["plan"]).read_text())
    assert (plan["precision"], plan["bf16_modules"]) == ("fp8-tensorwise", ["blocks.1.up"])
    said = " ".join(module_orchestrate("explain", "out", trial["id"]).stdout.split())
    assert "The outlier is token 3" in said and "Not quantised: head (the output head)" in said


@pytest.mark.skipif(not Path(ORACLES, "torchao").is_dir(), reason="ORCHESTRATE_ORACLES has no torchao")
def test_the_exported_filter_has_torchao_convert_the_layers_of_the_fixed_trial(trials, module_orchestrate):
    code = module_orchestrate("export", "out", trials["fp8-tensorwise"]["id"], "--to", "torch").stdout
    before = f"import sys; sys.path.append({ORACLES!r}); import planted; model = planted.Net()"
    after = "print(*(name for name, m in model.named_modules() if type(m).__name__ == 'Float8Linear'))"
    script = "\n".join([before, code, after])
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=module_orchestrate.folder, capture_output=True, text=True
    )
    assert done.stdout.split() == ["embed", "blocks.0.up", "blocks.0.down", "blocks.1.down"], done.stderr


def test_accelerate_gets_the_filter_through_its_recipe(trials, module_orchestrate):
    code = module_orchestrate("export", "out", trials["fp8-tensorwise"]["id"], "--to", "accelerate").stdout
    compile(code, "exported", "exec")
    assert (
        'mixed_precision="fp8"' in code
        and "module_filter_func=is_quantised" in code
        and "'blocks.1.up'," in code
    )


def test_every_known_case_gets_its_answer(orchestrate, cases):
    folder = cases.with_name("fp8-cases")
    expected = json.loads((folder / "expected.json").read_text())
    include = [
        {"recipe": str(folder / f"{name}.py"), "precision": case["precision"]}
        for name, case in expected.items()
    ]
    orchestrate.write("cases.yaml", json.dumps({"sweep": include[0] | {"include": include[1:]}}))
    orchestrate("sweep", "cases.yaml", "--out", "out", "--address", "none", PYTHONDONTWRITEBYTECODE="1")
    orchestrate("fix", "out", PYTHONDONTWRITEBYTECODE="1")
    trials = [trial for trial in orchestrate.report("out")["trials"] if trial["quantised"]]
    assert len(trials) == len(expected)
    for trial in trials:
        case = expected[Path(trial["recipe"]).stem]
        assert trial["verdict"] in case["verdict"]
        if "module" in case:
            assert trial["fault"]["module"] == case["module"] and trial["fault"]["kind"] in case["kind"]
            assert trial["fix"]["verified"] and trial["fix"]["precision"] == case["precision"]
            assert len(trial["fix"]["bf16_modules"]) == case["fix_modules"]
