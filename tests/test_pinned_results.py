"""Losses, faults and fixes that no restructuring may change.

After a deliberate change, a run with `REPIN=1 ORCHESTRATE_SLOW_TESTS=1` writes them again.
"""

import json
import os
import runpy
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parent
PINNED = TESTS / "pinned_results.json"
PLANTED = TESTS / "workers/diagnosis/faulty_models.py"
WRAPS = sorted(file.stem for file in (TESTS.parent / "conf/wrap").glob("*.yaml"))


def arithmetic():
    """Equal where kernels add in the same order, so that losses can be compared bit for bit."""
    return [torch.__version__, sorted(k for k, v in torch.cpu.get_capabilities().items() if v is True)]


def essentials(trial):
    fault, fix = trial["fault"] or {}, trial["fix"] or {}
    return {
        "losses": trial["losses"],
        "verdict": trial["verdict"],
        "fault": {key: fault.get(key) for key in ("kind", "module", "op", "phase", "step", "source")},
        "fix": fix.get("overrides"),
    }


@pytest.fixture(scope="module")
def results(module_orchestrate):
    planted = [
        {
            "recipe": f"{PLANTED}:{case.__name__}",
            "precision": case.precision,
            "wrap": "checkpoint" if case.checkpoint else "none",
        }
        for case in runpy.run_path(str(PLANTED))["Recipe"].__subclasses__()
    ]
    grid = {"recipe": f"{TESTS}/workers/shapes.py:Dropout", "precision": "fp16-mixed", "wrap": WRAPS}
    config = {"sweep": grid | {"include": planted}, "train": {"steps": 8, "loss_scale": 256}, "device": "cpu"}
    module_orchestrate.write("pinned.yaml", json.dumps(config))
    module_orchestrate("sweep", "pinned.yaml", "--out", "out")
    module_orchestrate("fix", "out", expect=3)
    found = {
        f"{trial['recipe'].rpartition(':')[2]} {trial['precision']} {trial['wrap']}": essentials(trial)
        for trial in module_orchestrate.report("out")["trials"]
    }
    if os.environ.get("REPIN"):
        rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(row)}" for name, row in found.items())
        PINNED.write_text(f'{{"arithmetic": {json.dumps(arithmetic())}, "trials": {{\n{rows}\n}}}}\n')
    return found


def test_verdicts_faults_and_fixes_are_the_pinned_ones(results):
    for name, pinned in json.loads(PINNED.read_text())["trials"].items():
        assert results[name] | {"losses": None} == pinned | {"losses": None}, name


def test_losses_are_the_pinned_ones(results):
    stored = json.loads(PINNED.read_text())
    for name, pinned in stored["trials"].items():
        if stored["arithmetic"] == arithmetic():
            assert results[name]["losses"] == pinned["losses"], name
        elif pinned["verdict"] == "stable":
            assert results[name]["losses"] == pytest.approx(pinned["losses"], rel=5e-3), name
