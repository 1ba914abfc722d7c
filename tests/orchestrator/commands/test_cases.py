"""The models with known answers, from sweep to fix."""

import json

import pytest

pytestmark = pytest.mark.slow  # watching/test_agreement.py holds their verdicts, but for faults of a wrap

SEEDS = 8  # of each healthy model
# Healthy, and yet one's own loop would raise, or update BatchNorm's statistics twice.
WARNINGS_THAT_ARE_NO_ALARM = ("find_unused_parameters", "inside a checkpointed block")


@pytest.fixture(scope="module")
def expected(cases):
    """By the recipe's path."""
    return {
        folder / f"{name}.py": case
        for folder in (cases, cases.with_name("more-cases"))
        for name, case in json.loads((folder / "expected.json").read_text()).items()
    }


@pytest.fixture(scope="module")
def outcomes(module_orchestrate, expected):
    include = [
        {"recipe": str(path), "precision": case["precision"], "wrap": case["wrap"]}
        | {"seed": list(range(SEEDS)) if case["verdict"] == ["stable"] else 0}
        | {key: json.loads(value) for key, value in (word.split("=") for word in case.get("overrides", []))}
        for path, case in expected.items()
    ]
    module_orchestrate.write("cases.yaml", json.dumps({"sweep": include[0] | {"include": include[1:]}}))
    module_orchestrate("sweep", "cases.yaml", "--out", "out", PYTHONDONTWRITEBYTECODE="1")
    module_orchestrate("fix", "out", expect=3, PYTHONDONTWRITEBYTECODE="1")
    trials = module_orchestrate.report("out")["trials"]
    return [
        (path, case, trial)
        for path, case in expected.items()
        for trial in trials
        if trial["recipe"].endswith(f"/{path.name}") and trial["precision"] == case["precision"]
    ]


def test_each_case_gets_its_verdict_kind_and_place(outcomes, expected):
    assert {path for path, *_ in outcomes} == expected.keys()
    for path, case, trial in outcomes:
        fault = trial["fault"] or {}
        assert trial["verdict"] in case["verdict"], path
        assert "kind" not in case or fault["kind"] in case["kind"], path
        assert "phase" not in case or fault["phase"] == case["phase"], path
        assert "module" not in case or f"{fault['module']}.".startswith(f"{case['module']}."), path
        assert "line" not in case or fault["source"] == f"{path.name}:{case['line']}", path
        assert "says" not in case or case["says"] in fault["message"], path
        assert "warns" not in case or fault or trial["warnings"] or trial["findings"], path


def test_a_healthy_case_raises_no_alarm_on_any_seed(outcomes):
    healthy = [outcome for outcome in outcomes if outcome[1]["verdict"] == ["stable"]]
    assert len(healthy) == SEEDS * len({path for path, *_ in healthy})
    for path, case, trial in healthy:
        assert trial["fault"] is None and trial["outlook"] is None, path
        assert "warns" in case or all(each["severity"] == "note" for each in trial["findings"]), path
        for warning in () if "warns" in case else trial["warnings"]:
            assert path.parent.name == "more-cases" and any(w in warning for w in WARNINGS_THAT_ARE_NO_ALARM)


def test_each_fix_is_verified_small_and_keeps_the_mode(outcomes):
    for path, case, trial in outcomes:
        fix = trial["fix"]
        if "fix_modules" in case:
            assert fix["verified"] and fix["precision"] == case["precision"], path
            assert len(fix["fp32_modules"]) <= case["fix_modules"], path
            assert any(fix[f"fp32_{part}"] for part in ("modules", "inputs", "buffers", "loss")), path
            assert max(fix["seeds"]) >= SEEDS, "verified on a seed that the sweep never ran"
        elif trial["verdict"] == "broken":
            assert fix["verified"], path
        else:
            assert fix is None, path


def test_explain_names_the_op_its_line_and_the_values(outcomes, module_orchestrate, cases):
    trial = next(trial for *_, trial in outcomes if trial["fault"] and trial["fault"]["op"] == "mul")
    said = " ".join(module_orchestrate("explain", "out", trial["id"][:6]).stdout.split())
    file, line = trial["fault"]["source"].split(":")
    assert "x * x" in (cases / file).read_text().splitlines()[int(line) - 1]
    assert all(words in said for words in (trial["fault"]["source"], "fp16 ends at 65,504", "Verified"))
