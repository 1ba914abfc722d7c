"""Watches one short loop after another on two ranks, each into a folder of its name."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import orchestrator

dist.init_process_group("gloo")
rank = dist.get_rank()
for case in sys.argv[1:]:
    torch.manual_seed(rank if case == "own_start" else 0)
    model = nn.ModuleDict({"body": nn.Linear(6, 6), "head": nn.Linear(6, 1)})
    by_hand = case in ("own_start", "now_and_then")
    body = model["body"] if by_hand else DistributedDataParallel(model["body"])
    head = model["head"] if by_hand or case == "head_outside" else DistributedDataParallel(model["head"])
    optimizer = torch.optim.SGD(model.parameters(), 0.05 * (1 + rank * (case == "own_rate")))
    rows = torch.Generator().manual_seed(0 if case in ("same_rows", "overlapping") else rank)
    with orchestrator.watch(model, out=case):
        for step in range(30):
            x = torch.randn(12, 6, generator=rows)[4 * rank * (case == "overlapping") :][:8]
            optimizer.zero_grad()
            (head(body(x).tanh()) - x[:, :1]).square().mean().backward()
            for weight in model.parameters() if case == "own_start" else ():
                dist.all_reduce(weight.grad)
            optimizer.step()
            for weight in model.parameters() if case == "now_and_then" and step % 12 == 11 else ():
                dist.all_reduce(weight.data)
                weight.data /= 2
dist.destroy_process_group()
