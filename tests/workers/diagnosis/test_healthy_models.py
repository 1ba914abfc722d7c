import re
from pathlib import Path

import pytest

from orchestrator.judging.margins import warnings_for
from orchestrator.judging.metrics import summarise
from orchestrator.workers.schema.spec import Spec, Train

MODELS = Path(__file__).with_name("healthy_models.py")


@pytest.mark.parametrize("precision", [pytest.param("fp16-mixed", marks=pytest.mark.slow), "bf16-master"])
@pytest.mark.parametrize("name", re.findall(r"class (\w+)\(Recipe\)", MODELS.read_text()))
def test_a_healthy_model_raises_no_alarm(train_and_judge, name, precision):
    spec = Spec(f"{MODELS}:{name}", precision, seed=1, train=Train(steps=30))
    judgement, measured = train_and_judge(spec)
    assert judgement.verdict == "stable", judgement
    assert not warnings_for(measured, judgement, summarise(spec, measured, judgement.gap))
