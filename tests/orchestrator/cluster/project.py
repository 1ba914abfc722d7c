"""A user's project: a recipe in a folder of its own, with a module and data beside it."""

AWKWARD = """two words, "quotes" and $(touch expanded) `id`"""
_RECIPE = """
import json, os, time
from pathlib import Path

import torch
from layers import network

def build(config):
    assert config.model.note == AWKWARD
    return network()

def batches(config):
    scale = json.loads(Path(__file__).with_name("scale.json").read_text())
    rows = torch.tensor(list(map(float, Path(config.data.path).read_text().split()))).view(-1, 4)
    return [(part, part.sum(1, keepdim=True) * scale) for part in rows.split(8)]

def loss(model, batch):
    output = model(batch[0])
    while output.dtype == torch.bfloat16 and os.path.exists(GATE):
        time.sleep(0.05)
    return torch.nn.functional.mse_loss(output.float(), batch[1])
"""
_LAYERS = """
from torch import nn

class Block(nn.Linear):
    def forward(self, x):
        return nn.functional.gelu(super().forward(x))

def network():
    return nn.Sequential(Block(4, 16), Block(16, 16), nn.Linear(16, 1))
"""
_CONFIG = """
sweep:
  recipe: [../models/net.py]
  precision: [fp32, bf16-mixed]
  wrap: [none, fsdp]
  exclude: [{precision: bf16-mixed, wrap: fsdp}]
train: {steps: 12}
data: {path: ../rows.txt}
"""


def write_project(shell):
    """Returns the config and its overrides, and a file that stalls the bf16 trial while it exists."""
    gate = shell.folder / "gate"
    shell.write("my project/models/net.py", f"AWKWARD, GATE = {AWKWARD!r}, {str(gate)!r}\n{_RECIPE}")
    shell.write("my project/models/layers.py", _LAYERS)
    shell.write("my project/models/scale.json", "0.5")
    shell.write("my project/rows.txt", "\n".join(f"{n % 3} {n % 5} {n % 7} -1" for n in range(32)))
    shell.write("my project/conf/grid.yaml", _CONFIG)
    return ["my project/conf/grid.yaml", f"model.note='{AWKWARD}'"], gate
