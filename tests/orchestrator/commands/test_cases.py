"""The models with known answers, from sweep to fix."""

import json

import pytest


@pytest.fixture(scope="module")
def outcomes(module_orchestrate, cases):
    expected = json.loads((cases / "expected.json").read_text())
    include = [
        {"recipe": str(cases / f"{name}.py"), "precision": case["precision"], "wrap": case["wrap"]}
        | {"seed": list(range(5)) if case["verdict"] == ["stable"] else 0}
        for name, case in expected.items()
    ]
    module_orchestrate.write("cases.yaml", json.dumps({"sweep": include[0] | {"include": include[1:]}}))
    module_orchestrate("sweep", "cases.yaml", "--out", "out", PYTHONDONTWRITEBYTECODE="1")
    module_orchestrate("fix", "out", expect=3, PYTHONDONTWRITEBYTECODE="1")
    trials = module_orchestrate.report("out")["trials"]
    return [
        (name, case, trial)
        for name, case in expected.items()
        for trial in trials
        if trial["recipe"].endswith(f"/{name}.py") and trial["precision"] == case["precision"]
    ]


def test_each_case_gets_its_verdict_kind_and_module(outcomes):
    assert len(outcomes) > 13
    for name, case, trial in outcomes:
        fault = trial["fault"] or {}
        assert trial["verdict"] in case["verdict"], name
        assert "kind" not in case or fault["kind"] in case["kind"], name
        assert "phase" not in case or fault["phase"] == case["phase"], name
        assert "module" not in case or f"{fault['module']}.".startswith(f"{case['module']}."), name
        if case["verdict"] == ["stable"]:
            assert not fault and bool(trial["warnings"]) == case.get("warns", False), name


def test_each_fix_is_verified_small_and_keeps_the_mode(outcomes):
    for name, case, trial in outcomes:
        fix = trial["fix"]
        if "fix_modules" in case:
            assert fix["verified"] and fix["precision"] == case["precision"], name
            assert 1 <= len(fix["fp32_modules"]) <= case["fix_modules"], name
            assert max(fix["seeds"]) > 4, "verified on a seed that the sweep never ran"
        elif trial["verdict"] == "broken":
            assert fix["verified"], name
        else:
            assert fix is None, name


def test_explain_names_the_op_its_line_and_the_values(outcomes, module_orchestrate, cases):
    trial = next(trial for *_, trial in outcomes if trial["fault"] and trial["fault"]["op"] == "mul")
    said = " ".join(module_orchestrate("explain", "out", trial["id"][:6]).stdout.split())
    file, line = trial["fault"]["source"].split(":")
    assert "x * x" in (cases / file).read_text().splitlines()[int(line) - 1]
    assert all(words in said for words in (trial["fault"]["source"], "fp16 ends at 65,504", "Verified"))
