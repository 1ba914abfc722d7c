"""A loop on a stand-in for DeepSpeed's engine, which treats torch as ZeRO's stage 2 does in release 0.20."""

import json
import math
import sys
from importlib import import_module
from importlib.util import spec_from_loader

import torch
from torch import nn

PARTS = 2  # micro-batches


class Zero:
    def __init__(self, optimizer, loss_scale):
        self.optimizer, self.loss_scale, self._global_grad_norm = optimizer, loss_scale, 0.0
        self.groups = [group["params"] for group in optimizer.param_groups]
        self.flat = [
            torch.cat([weight.detach().float().flatten() for weight in each]) for each in self.groups
        ]
        self.sums = list(map(torch.zeros_like, self.flat))
        for group, flat in zip(optimizer.param_groups, self.flat, strict=True):
            group["params"] = [flat]

    def take_gradients(self):
        for weights, total in zip(self.groups, self.sums, strict=True):
            total += torch.cat([weight.grad.flatten() for weight in weights]) / self.loss_scale
            for weight in weights:
                weight.grad = None

    def step(self):
        sums, self.sums = self.sums, list(map(torch.zeros_like, self.flat))
        self._global_grad_norm = float(torch.cat(sums).norm().nan_to_num(math.inf, math.inf))
        if math.isinf(self._global_grad_norm):
            self.loss_scale /= 2
            return
        groups = self.optimizer.param_groups
        for group, weights, flat, total in zip(groups, self.groups, self.flat, sums, strict=True):
            self.optimizer.param_groups, flat.grad = [group], total
            self.optimizer.step()
            for weight, values in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
                weight.data.copy_(values.view_as(weight))
        self.optimizer.param_groups = groups


class DeepSpeedEngine(nn.Module):
    def __init__(self, model, optimizer):
        super().__init__()
        self.module, self.optimizer, self.micro_steps = model.half(), Zero(optimizer, 2.0**16), 0
        self.announced = []  # the engine's own account of its passes, which a replay must not add to

        def prologue(*_, announce=self.announced.append):
            announce(1)

        prologue.__module__ = "deepspeed.runtime.engine"
        model.register_forward_pre_hook(prologue)

    def fp16_enabled(self):
        return True

    def gradient_accumulation_steps(self):
        return PARTS

    def forward(self, x):
        return self.module(x)

    def backward(self, loss):
        (loss / PARTS * self.optimizer.loss_scale).backward()
        self.optimizer.take_gradients()

    def _take_model_step(self):
        self.optimizer.step()

    def step(self):
        self.micro_steps += 1
        if self.micro_steps % PARTS == 0:
            self._take_model_step()


class Loader:
    """Makes this file's engine importable under DeepSpeed's name."""

    def find_spec(self, name, path=None, target=None):
        return spec_from_loader(name, self, is_package=True) if name.startswith("deepspeed") else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.DeepSpeedEngine = DeepSpeedEngine


sys.meta_path.append(Loader())
import_module("deepspeed.runtime.engine")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1))
groups = [{"params": [weight for weight in model.parameters() if weight.dim() == dim]} for dim in (2, 1)]
engine, losses, norms = DeepSpeedEngine(model, torch.optim.AdamW(groups, 1e-2)), [], []
for number in range(8 * PARTS):
    x = torch.randn(16, 8)
    y = x.sum(1, keepdim=True)
    if sys.argv[1:] and number == 13:
        x = x.sign() * 6e4
    loss = nn.functional.mse_loss(engine(x.half()).float(), y)
    engine.backward(loss)
    engine.step()
    losses.append(loss.item())
    norms.append(engine.optimizer._global_grad_norm)
means = torch.tensor(losses).view(-1, PARTS).mean(1).tolist()
print(json.dumps({"losses": means, "norms": norms[PARTS - 1 :: PARTS], "passes": len(engine.announced)}))
