import json
import linecache
import shlex

import pytest
from transformers.models.xlnet import modeling_xlnet

# One layer overflows from the first step, one only on rare batches, and one is innocent.
TWO_FAULTS = """
class Loud(nn.Module):
    def __init__(self, rare):
        super().__init__()
        self.linear, self.rare = nn.Linear(8, 8), rare

    def forward(self, x, marked):
        gain = 1000.0 if marked or not self.rare else 1.0
        return x + (self.linear(x) * gain * gain) / gain / gain

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.innocent = Loud(False), nn.Linear(8, 8)
        self.rarely, self.head = Loud(True), nn.Linear(8, 1)

    def forward(self, x, marked):
        return self.head(self.rarely(self.innocent(self.always(x, marked)), marked))

def build():
    return Net()

def batches():
    for step in range(10):
        x = torch.randn(16, 8)
        yield x, x.sum(1, keepdim=True), step == 7

def loss(model, batch):
    return nn.functional.mse_loss(model(batch[0], batch[2]), batch[1])
"""


def test_a_fix_covers_later_steps_is_minimal_and_its_overrides_work(orchestrate):
    orchestrate.recipe(changes=TWO_FAULTS)
    words = ("check", "model.py", "precision=fp16-mixed", "train.steps=20")
    orchestrate(*words, "--out", "out", expect=3)
    printed = orchestrate("fix", "out").stdout
    trial = orchestrate.report("out")["trials"][0]
    assert trial["verdict"] == "broken" and trial["fix"]["verified"]
    assert trial["fix"]["fp32_modules"] == ["always", "rarely"]
    assert shlex.join(trial["fix"]["overrides"]) in printed
    assert (
        json.loads((orchestrate.folder / "out" / trial["fix"]["plan"]).read_text())["precision"]
        == "fp16-mixed"
    )

    axis = "fp32_modules=[always,rarely],[always],[rarely]"
    orchestrate(*words, axis, "--out", "out", expect=3)
    verdicts = [trial["verdict"] for trial in orchestrate.report("out")["trials"]]
    assert verdicts[:3] == ["stable", "broken", "broken"]


@pytest.mark.slow
def test_stock_xlnet_in_bf16_is_explained_by_its_line_and_made_to_train(orchestrate):
    orchestrate("check", "xlnet", "precision=bf16-true", "train.steps=10", "--out", "out", expect=3)
    said = orchestrate("explain", "out").stdout
    orchestrate("fix", "out")
    trial = orchestrate.report("out")["trials"][0]
    file, line = trial["fault"]["source"].split(":")
    assert (trial["fault"]["kind"], file) == ("dtype_mismatch", "modeling_xlnet.py")
    assert trial["fault"]["source"] in said and "torch." in linecache.getline(
        modeling_xlnet.__file__, int(line)
    )
    assert trial["fix"]["verified"] and trial["fix"]["precision"] == "bf16-true"
