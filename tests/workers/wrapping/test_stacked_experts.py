"""Weights whose first dimension is too short for the ranks are split on another."""

from functools import partial

import pytest
import torch
from torch.distributed.tensor import Shard

from orchestrator.workers.runtime import ranks
from orchestrator.workers.runtime.tensors import local
from orchestrator.workers.schema.messages import Job
from orchestrator.workers.schema.records import Measurements
from orchestrator.workers.training import assembly
from orchestrator.workers.training.checkpoints import Checkpoints
from orchestrator.workers.wrapping import fully_sharded
from orchestrator.workers.wrapping.placement import placement

RECIPE = """
import torch
from torch import nn

class Experts(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape) / 4)

    def forward(self, x):
        return (x @ self.weight).tanh().mean(0)

def build():
    torch.manual_seed(0)
    return nn.Sequential(Experts(1, 4, 5), Experts(3, 5, 6), Experts(2, 6, 4))

def blocks(model): return list(model)
def batches(): yield torch.linspace(-1, 1, 16).view(4, 4)
def loss(model, batch): return (model(batch).float() - 1).square().mean()
"""


@pytest.mark.parametrize(
    ("shape", "size", "dim"),
    [
        ((8, 28672, 4096), 64, 1),
        ((8, 28672, 4096), 8, 0),
        ((60, 1408, 2048), 48, 0),  # no other dimension divides
        ((60, 1400, 2048), 128, 2),
        ((50257, 768), 64, 0),  # little padding
        ((3,), 64, 0),
    ],
)
def test_the_first_dimension_is_split_unless_much_of_it_would_be_padding(shape, size, dim):
    assert placement(torch.empty(shape, device="meta"), size) == Shard(dim)


def train_across_a_checkpoint(folder, job):
    """Two steps as release 0.2 split the weights, and two after each of two resumptions."""
    joined, losses = ranks.join(job), []
    for updates in (2, 4, 6):
        fully_sharded.placement = placement if updates > 2 else lambda weight, ranks: None
        recipe = assembly.load_recipe(job.spec)
        trainer = assembly.set_up(job.spec, recipe, joined, Measurements())
        checkpoints = Checkpoints(trainer, folder)
        checkpoints.resume()
        losses += [trainer.step(next(iter(recipe.batches()))) for _ in range(2)]
        assert trainer.updates == updates
        checkpoints.save(updates, {"measured": {}})
        checkpoints.wait()
    weights = trainer.parallel.parameters
    wholes = [trainer.parallel.whole(name, weight.detach()).tolist() for name, weight in weights.items()]
    return losses, wholes, [tuple(local(weight).shape) for weight in weights.values()]


def test_they_train_as_in_plain_torch_and_resume_from_either_split(tmp_path, make_spec, call_on_ranks):
    (tmp_path / "experts.py").write_text(RECIPE)
    spec = make_spec(tmp_path / "experts.py", "fp32", "fsdp", train={"lr": 0.05})
    losses, weights, shapes = call_on_ranks(partial(train_across_a_checkpoint, tmp_path / "kept"), Job(spec))
    assert shapes == [(1, 2, 5), (3, 5, 3), (1, 6, 4)]

    recipe = {}
    exec(RECIPE, recipe)
    model = recipe["build"]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    for found in losses:
        loss = recipe["loss"](model, next(recipe["batches"]()))
        assert found == pytest.approx(loss.item(), rel=1e-5)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(list(map(torch.tensor, weights)), [p.detach() for p in model.parameters()])
