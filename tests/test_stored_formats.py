"""What a release stored must open in every later one. Never change the files in stored/; add a folder."""

import shutil
from pathlib import Path

import torch
from torch import nn

from orchestrator import apply_plan

FORMAT_1 = Path(__file__).parent / "stored/format-1"


def test_a_sweep_folder_of_format_1_opens_whole(orchestrate):
    shutil.copytree(FORMAT_1, orchestrate.folder / "old")
    report = orchestrate.report("old")
    fp32, fp16 = report["trials"]
    assert (fp32["verdict"], len(fp32["losses"]), report["unfinished"]) == ("stable", 8, [])
    assert (fp16["verdict"], fp16["fault"]["kind"], fp16["fault"]["module"]) == ("broken", "overflow", "0")
    assert (fp16["fix"]["fp32_modules"], fp16["fix"]["verified"]) == (["0"], True)
    assert "65,504" in orchestrate("explain", "old").stdout
    assert "overflow" in orchestrate("report", "old", "--format", "html").stdout


def test_a_plan_of_format_1_applies():
    model = apply_plan(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), next(FORMAT_1.glob("plans/*.json")))
    with torch.autocast("cpu", torch.float16):
        assert model[0](torch.ones(8)).dtype is torch.float32
