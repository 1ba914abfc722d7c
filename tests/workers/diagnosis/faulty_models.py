"""Recipes with faults as they occur in real models. Each says in which mode, and what should be found."""

import random

import torch
import torch.nn.functional as F
from torch import nn


class Recipe:
    precision, checkpoint, kinds, module, phase = "fp16-mixed", 0, ("overflow",), "layers.1", "forward"

    def build(self):
        model = Net()
        model.layers[1] = self.Layer()
        return model

    def batches(self):
        mix = torch.randn(16, 16) / 4
        for step in range(1000):
            x = torch.randn(8, 10, 16)
            yield self.changed(x, step), torch.tanh(x @ mix)

    def changed(self, x, step):
        return x

    def loss(self, model, batch):
        return F.mse_loss(model(batch[0]).float(), batch[1].float())


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        return x + self.branch(self.linear(x))

    def branch(self, h):
        return F.gelu(h)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(16, 16), nn.Linear(16, 16)
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x):
        x = self.embed(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(F.layer_norm(x, (16,)))


class AttentionScaledTooLate(Recipe):
    class Layer(Layer):
        def branch(self, h):
            return (((h * 300) @ (h * 300).mT) / 9e4).softmax(-1).to(h.dtype) @ h


class FullyMaskedRow(Recipe):
    """The lowest number plus a negative score is -inf, and a row of those is NaN."""

    class Layer(Layer):
        def branch(self, h):
            scores = h @ h.mT - 100
            padding = torch.zeros(10, 1, dtype=scores.dtype)
            padding[-1] = torch.finfo(scores.dtype).min
            return (scores + padding).softmax(-1).to(h.dtype) @ h


class SoftmaxByHand(Recipe):
    precision = "fp16-master"

    class Layer(Layer):
        def branch(self, h):
            weights = (h * 15).exp()
            return weights / weights.sum(-1, keepdim=True)


class RareBatch(Recipe):
    module = "embed"
    Layer = Layer

    def changed(self, x, step):
        return x * 1e5 if step == 6 else x


class LogOfASaturatedSigmoid(Recipe):
    kinds = ("nonfinite", "underflow")

    class Layer(Layer):
        def branch(self, h):
            return torch.sigmoid(h * 15 - 5).log().to(h.dtype) / 15


class VarianceFromSquares(Recipe):
    precision, kinds = "bf16-master", ("drift", "nonfinite")

    class Layer(Layer):
        def branch(self, h):
            h = h + 30
            variance = (h * h).mean(-1, keepdim=True) - h.mean(-1, keepdim=True) ** 2
            return (h - h.mean(-1, keepdim=True)) * (variance.abs() + 1e-3).rsqrt()


class RunningSum(Recipe):
    precision, kinds = "bf16-master", ("drift",)

    class Layer(Layer):
        def branch(self, h):
            total, part = torch.zeros_like(h), h / 250
            for _ in range(1000):
                total = total + part
            return total


class RotaryTable(Recipe):
    """Its frequencies are a buffer, so they are cast with the weights."""

    precision, kinds = "bf16-true", ("drift",)

    class Layer(Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("frequencies", 0.9 ** torch.arange(16.0))

        def branch(self, h):
            angles = torch.arange(4000, 4010).float()[:, None] * self.frequencies.float()
            return 3 * h * angles.cos().to(h.dtype)


class NormAtZero(Recipe):
    """The forward pass is sound. The square root's gradient at a variance flushed to zero is not."""

    precision, kinds, phase = "fp16-master", ("nonfinite", "underflow", "overflow"), None

    class Layer(Layer):
        def branch(self, h):
            small = h * 1e-5
            return h + (small * small + 1e-12).sqrt()


class Inverse(Recipe):
    precision, kinds = "bf16-true", ("unsupported_op",)

    class Layer(Layer):
        def branch(self, h):
            return h @ torch.linalg.inv(torch.eye(16, dtype=h.dtype) + self.linear.weight / 10)


class PlainTensorAttribute(Recipe):
    precision, kinds = "bf16-true", ("dtype_mismatch",)

    class Layer(Layer):
        def __init__(self):
            super().__init__()
            self.basis = torch.eye(16)

        def branch(self, h):
            return h @ self.basis


class WideTableLeaks(Recipe):
    """The next layer raises, but this one made the fp32 tensor."""

    precision, kinds = "bf16-true", ("dtype_mismatch",)

    class Layer(Layer):
        def branch(self, h):
            return h + torch.linspace(0, 1, 16)


class PythonsRandom(Recipe):
    precision, checkpoint, kinds, phase = "fp32", 1, ("recompute_mismatch",), "backward"

    class Layer(Layer):
        def branch(self, h):
            return F.gelu(h * random.uniform(0.2, 3))


class CallCounter(Recipe):
    precision, checkpoint, kinds, phase = "fp32", 1, ("recompute_mismatch",), "backward"

    class Layer(Layer):
        calls = 0

        def branch(self, h):
            self.calls += 1
            return torch.tanh(h * (1 + self.calls % 2))
