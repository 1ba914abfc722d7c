"""Losses that look at the whole batch are the same on two ranks as in one process."""

import os
import subprocess
import sys

import pytest

RANK = """
import sys
import torch
from torch import distributed
from orchestrator.recipes.config import Config
from orchestrator.recipes.loader import Recipe

def measured(recipe, model, batch, share):
    loss = recipe.loss(model, batch) * share
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return torch.cat([loss.detach()[None], *(gradient.flatten() for gradient in gradients)])

rank, cases = int(sys.argv[1]), []
for name, options in [("clip", {}), ("wav2vec2", {"objective": "pretrain"})]:
    recipe = Recipe(name, Config({"model": {"dropout": 0, **options}, "train": {"batch_size": 4}}))
    torch.manual_seed(0)
    model, batch = recipe.build().train(), next(iter(recipe.batches()))
    cases.append((recipe, model, batch, measured(recipe, model, batch, 1)))

distributed.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
for recipe, model, batch, whole in cases:
    part = {key: tensor.chunk(2)[rank] for key, tensor in batch.items()}
    split = measured(recipe, model, part, (recipe.weight(part) or 1) / (recipe.weight(batch) or 2))
    distributed.all_reduce(split)
    print(float((split - whole).norm() / whole.norm()))
distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_two_ranks_give_the_loss_and_gradients_of_one_process(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, str(rank), (tmp_path / "meeting").as_uri()],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in (0, 1)
    ]
    try:
        errors = [
            float(line)
            for rank in ranks
            for line in rank.communicate(timeout=300)[0].splitlines()
            if "[Gloo]" not in line
        ]
    finally:
        for rank in ranks:
            rank.kill()
    assert len(errors) == 4 and max(errors) < 1e-5
