"""`endings.py HOW`: trains in an unusual place, or ends in an unusual way. Faults come at step 5."""

import multiprocessing
import os
import sys
import threading

import torch
from torch import nn

how = sys.argv[1]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x, late):
        hidden = self.first(x)
        if late and how in ("overflow", "fork", "spawn", "subprocess", "thread", "later_thread", "returns"):
            hidden = hidden * 1e5  # overflows
        if late and how == "skipping":
            hidden = hidden + (hidden * 0).abs().sqrt()
        return self.last(hidden)


def train(steps=20, rank=None):
    torch.manual_seed(0)
    model, x = Net(), torch.randn(16, 8)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", 1024.0)
    for step in range(steps):
        if step == 5 and how == "raises":
            raise RuntimeError("a corrupt shard")
        if step == 5 and how == "killed":
            os.kill(os.getpid(), 9)
        if step == steps - 1 and how == "last_update":
            optimizer.param_groups[0]["lr"] = torch.nan
        with torch.autocast("cpu", torch.float16):
            loss = (model(x, step >= 5).float() - x.sum(1, keepdim=True)).square().mean()
        if how == "returns" and not loss.isfinite():
            return
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


if __name__ == "__main__":
    if how in ("fork", "spawn"):
        train(2)
        (child := multiprocessing.get_context(how).Process(target=train)).start()
        child.join()
    elif how == "subprocess":
        os.system(f"{sys.executable} {__file__} overflow")
    elif how in ("thread", "later_thread"):
        train(0 if how == "thread" else 3)
        threading.Thread(target=train).start()
    else:
        train(2 if how == "brief" else 20)
