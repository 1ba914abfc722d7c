"""`plan` as an adviser, through the command."""

import json
import shlex

import pytest

from orchestrator.config.loading import load_check
from orchestrator.judging.cost.step_time import lacks

MODEL = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        def block():
            return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Softplus(), nn.Linear(width, width))
        self.layers = nn.ModuleList(block() for _ in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


def build(config):
    return Net(config.model.width, config.model.layers)


def batches(config):
    yield torch.randn(config.train.batch_size, config.model.length, config.model.width)


def loss(model, batch):
    return model(batch).float().square().mean()
"""


def test_a_plan_finds_the_least_checkpointing_that_fits_and_ranks_by_gpu_hours(orchestrate):
    (orchestrate.folder / "net.py").write_text(MODEL)
    keys = ["model.width=1024", "model.layers=24", "model.length=4096", "train.batch_size=2", "train.steps=1"]
    keys += ["precision=bf16-true", "gpu=h100", "memory=2.15GB", "train.total_steps=3600", "gpu_hour_price=2"]
    plan = json.loads(orchestrate("plan", "net.py", *keys, "--format", "json").stdout)
    rows = {(t["wrap"], t["settings"].get("wrap.checkpoint")): t for t in plan["trials"]}
    assert not rows["none", None]["fits"] and rows["checkpoint", None]["fits"]
    (sparse,) = (trial for (_, every), trial in rows.items() if every)
    assert sparse["fits"] and sparse["metrics"]["micro_batch"] * sparse["metrics"]["accumulate"] == 2
    assert sparse["metrics"]["gpu_hours"] == pytest.approx(sparse["metrics"]["gpu_step_seconds"])
    order = [(not trial["fits"], trial["metrics"]["gpu_cost"]) for trial in plan["trials"]]
    assert order == sorted(order) and plan["cheapest"] == plan["trials"][0]["id"]
    assert plan["cheapest"] in orchestrate(*shlex.split(plan["prove_with"])[1:], "--dry-run").stdout


def test_ada_cards_have_rowwise_fp8_and_a_card_has_more_memory_than_its_label_in_decimal():
    for name in ("l40s", "rtx4090"):
        sweep = load_check("clip", [f"gpu={name}", "precision=fp8-rowwise,mxfp8"])
        assert [bool(lacks(trial.spec, sweep.gpu)) for trial in sweep.trials] == [False, True]
    assert load_check("clip", ["gpu=h100"]).memory == 85_520_809_984  # as the card itself reports it
