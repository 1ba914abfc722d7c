"""A recipe with what plain wrappers get wrong. Trainer can take it too, as the model returns its own loss."""

import torch
from torch import nn

STEPS, ROWS, WIDTH = 4, 64, 32


class Cache:
    def __init__(self):
        self.keys = []


class Block(nn.Module):
    """Has running statistics, fills a cache, and stacks three experts, which two ranks cannot share out."""

    def __init__(self, inner):
        super().__init__()
        self.up, self.norm = nn.Linear(WIDTH, inner), nn.BatchNorm1d(inner, affine=False)
        self.mix = nn.Linear(inner, inner)
        self.experts = nn.Parameter(torch.randn(3, inner, WIDTH) / inner)

    def forward(self, *, x, cache):
        cache.keys.append(self.norm(self.up(x)))
        return x + self.mix(torch.stack(cache.keys).mean(0)).tanh() @ self.experts.sum(0)


class Gate(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain, self.mix = gain, nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.mix(x * self.gain) / self.gain


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        return (x * self.scale).to(x.dtype)


class Model(nn.Module):
    _keep_in_fp32_modules_strict = ("router",)

    def __init__(self, gain=1.0, tied=False, frozen=False, inner=WIDTH):
        super().__init__()
        self.gate, self.router, self.out = Gate(gain), Router(), nn.Linear(WIDTH, 1)
        self.layers = nn.ModuleList([Block(inner), Block(inner)])
        if tied:
            self.layers[1].up.weight = self.gate.mix.weight
        for module in (self.gate, self.layers[1].up):
            module.requires_grad_(not frozen)

    def forward(self, x, labels):
        x, cache = self.router(self.gate(x)), Cache()
        for layer in self.layers:
            x = layer(x=x, cache=cache)
        return {"loss": (self.out(x).float() - labels.float()).square().mean()}


def model_with(**settings):
    torch.manual_seed(0)
    return Model(**settings)


def build(config):
    return model_with(**config.model)


def batches():
    rows = torch.randn(STEPS, ROWS, WIDTH, generator=torch.Generator().manual_seed(0))
    return [{"x": x, "labels": x[:, :4].sum(1, keepdim=True)} for x in rows]


def loss(model, batch):
    assert model.layers  # as a loss reads model.config, which DDP hides
    return model(**batch)["loss"]
