"""Healthy recipes of many shapes, each with something that could be mistaken for a fault."""

import torch
import torch.nn.functional as F
from torch import nn


class Recipe:
    def batches(self):
        mix = torch.randn(16, 4)
        while True:
            x = torch.randn(32, 16)
            yield x, x @ mix

    def build(self):
        return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4))

    def loss(self, model, batch):
        return F.mse_loss(model(batch[0]).float(), batch[1].float())


class LargeLoss(Recipe):
    """The scaler needs a dozen steps to come down."""

    def loss(self, model, batch):
        return F.mse_loss(model(batch[0]).float(), batch[1].float(), reduction="sum") * 10


class NegativeLoss(Recipe):
    def loss(self, model, batch):
        return -F.cosine_similarity(model(batch[0]).float(), batch[1].float()).mean()


class Memorised(Recipe):
    """Its loss goes to nearly zero, where rounding is all that is left."""

    def batches(self):
        return [(torch.randn(4, 16), torch.randn(4, 4))]

    def optimizer(self, params):
        return torch.optim.Adam(params, 5e-3)


class NothingToLearn(Recipe):
    def batches(self):
        while True:
            yield torch.randn(8, 16), torch.randn(8, 4)


class HarderAndHarder(Recipe):
    def batches(self):
        for step, (x, y) in enumerate(super().batches()):
            yield x, y * (1 + step / 10)


class Convolutional(Recipe):
    """ReLU and max-pooling send a gradient another way for the least change of a value."""

    def build(self):
        layers = []
        for channels in (3, 16, 16, 16, 16, 16):
            layers += [nn.Conv2d(channels, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
            layers += [nn.MaxPool2d(2)] * (len(layers) in (6, 13))
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))

    def batches(self):
        patterns = torch.randn(4, 3, 8, 8)
        while True:
            labels = torch.randint(4, (8,))
            yield patterns[labels] + torch.randn(8, 3, 8, 8), labels

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])


class _Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(16, 8), nn.ModuleList(nn.Linear(16, 16) for _ in range(8))

    def forward(self, x):
        weight, chosen = self.router(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = (chosen == number).nonzero()[:, 0]
            out = out.index_add(0, rows, (expert(x[rows]) * weight[rows, None]).to(x.dtype))
        return x + out


class Routed(Recipe):
    def build(self):
        return nn.Sequential(_Experts(), _Experts(), nn.Linear(16, 4))


class _Sampler(nn.Module):
    def forward(self, x):
        mean, log_variance = x.chunk(2, -1)
        return mean + torch.randn_like(mean) * (0.5 * log_variance).exp().to(mean.dtype)


class Variational(Recipe):
    def build(self):
        return nn.Sequential(nn.Linear(16, 32), _Sampler(), nn.Linear(16, 4))


class _Guarded(nn.Linear):
    def forward(self, x):
        with torch.autocast("cuda", enabled=False):
            wide = F.linear(x.float() * 1e6, self.weight.float())
            return F.layer_norm(wide, wide.shape[-1:]).to(x.dtype)


class SelfGuarded(Recipe):
    def build(self):
        return nn.Sequential(nn.Linear(16, 16), _Guarded(16, 16, bias=False), nn.Linear(16, 4))


class _MaskedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = q @ k.mT / 4
        mask = torch.full_like(scores, torch.finfo(scores.dtype).min).triu(1)
        return x + (scores + mask).softmax(-1).to(v.dtype) @ v


class LowestNumberMask(Recipe):
    def build(self):
        return nn.Sequential(_MaskedAttention(), _MaskedAttention(), nn.Linear(16, 4))


class Deep(Recipe):
    def build(self):
        layers = (nn.TransformerEncoderLayer(16, 2, 32) for _ in range(8))
        return nn.Sequential(*layers, nn.Linear(16, 4))


class Contrastive(Recipe):
    def loss(self, model, batch):
        one, other = F.normalize(
            model(torch.cat([batch[0], batch[0] + 0.3 * batch[0].roll(1, 1)])), dim=-1
        ).chunk(2)
        return F.cross_entropy(one @ other.T / 0.05, torch.arange(len(one)))


class Hinged(Recipe):
    def loss(self, model, batch):
        return F.l1_loss(model(batch[0]).float(), batch[1].float())

    def optimizer(self, params):
        return torch.optim.SGD(params, 0.05, momentum=0.9)


class _ZeroStart(nn.Linear):
    """As LoRA starts: at first, the layer before it has no gradient at all."""

    def reset_parameters(self):
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)


class ZeroInitialised(Recipe):
    def build(self):
        return nn.Sequential(nn.Linear(16, 64), nn.GELU(), _ZeroStart(64, 4))


class Saturated(Recipe):
    """Gradients fade through the sigmoids, in fp32 too."""

    def build(self):
        return nn.Sequential(
            *(nn.Sequential(nn.Linear(16, 16), nn.Sigmoid()) for _ in range(5)), nn.Linear(16, 4)
        )
