"""Trains on two ranks, with each subset of them watched in turn, and prints a digest of the weights."""

import contextlib
import datetime
import hashlib
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import orchestrator


def train(wrap, watch, extra_step):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 15), nn.Dropout(0.1), nn.Tanh(), nn.Linear(15, 1))
    if wrap == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer, probe = torch.optim.AdamW(model.parameters(), 1e-3), nn.Linear(2, 1)
    torch.manual_seed(1 + dist.get_rank())
    with watch(model):
        for step in range(300):
            x = torch.randn(8, 8)
            with torch.autocast("cpu", torch.bfloat16, enabled=wrap == "ddp"):
                loss = (model(x).float() - x.sum(1, keepdim=True)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == extra_step and dist.get_rank() == 0:
                probe(torch.ones(2)).sum().backward()
                torch.optim.SGD(probe.parameters(), 0.1).step()
    values = [
        getattr(weight, "to_local", weight.detach)().detach().flatten() for weight in model.parameters()
    ]
    return hashlib.sha256(torch.cat(values).numpy().tobytes()).hexdigest()


def main(rank, folder, wrap):
    limit = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", limit, world_size=2, rank=rank)
    for watched in ("none", "0", "1", "01", "01-uneven"):

        def watch(model, watched=watched):
            out = f"{folder}/{watched}"
            return orchestrator.watch(model, out=out) if str(rank) in watched else contextlib.nullcontext()

        sys.stdout.write(f"{rank} {train(wrap, watch, 100 if 'uneven' in watched else None)}\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, tuple(sys.argv[1:]), nprocs=2)
