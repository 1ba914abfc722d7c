import warnings

import pytest
import torch

import orchestrator


@pytest.fixture
def audit(tmp_path):
    """Watches `loop()` as it trains `model`, and returns its trial."""

    def run(model, loop, **options):
        with warnings.catch_warnings(action="ignore"), orchestrator.watch(model, out=tmp_path, **options):
            loop()
        (trial,) = orchestrator.load(tmp_path).trials
        assert trial.verdict != "error", trial.reason
        trial["faults"] = [each.kind for each in trial.findings if each.severity == "fault"]
        trial["states"] = {check.name: check.get("reason", check.state) for check in trial.checks}
        return trial

    return run


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
