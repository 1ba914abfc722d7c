"""Loops whose models or losses have code that torch cannot see into. The first argument names one."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

CASE, LOUD_FROM = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 99


class Base(torch.autograd.Function):
    """In the style of torch.func, whose forward gets no context."""

    @staticmethod
    def forward(x):
        return x + (x - x).sqrt()

    @staticmethod
    def setup_context(context, inputs, output):
        pass

    @staticmethod
    def backward(context, gradient):
        return gradient * torch.nan


class Fenced(Base):
    """Only its own backward is sound: not its base's, nor the one that its ops imply."""

    @staticmethod
    def backward(context, gradient):
        return gradient


def flash(query, key, value):
    if {query.dtype, key.dtype, value.dtype} not in ({torch.float16}, {torch.bfloat16}):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    return F.scaled_dot_product_attention(query, key, value)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        return x + flash(*self.qkv(x).chunk(3, -1))


class Gate(nn.Module):
    """Its product overflows fp16 on loud inputs, or with `coarse` rounds small ones away."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, 16)

    def forward(self, x, loudness):
        h = self.up(x)
        if CASE == "coarse":
            return (h + 3000) - 3000
        return x + (h * loudness) * h / loudness / 10


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.gate, self.head = nn.Linear(8, 16), Gate(), nn.Linear(16, 1)
        self.blocks = nn.Sequential(*(Attention() for _ in range(0 if CASE == "function" else 2)))

    def forward(self, x, loudness):
        return self.head(self.gate(self.blocks(self.stem(x)), loudness))


torch.manual_seed(0)
model = Net()
if CASE == "half":
    model.half()
optimizer = torch.optim.SGD(model.parameters(), 1e-2)
for step in range(6):
    x = torch.randn(8, 4, 8).to(model.stem.weight.dtype)
    with torch.autocast("cpu", torch.float16, enabled=CASE != "half"):
        y = model(x, 6e4 if step >= LOUD_FROM else 1.0).float()
    F.mse_loss(Fenced.apply(y) if CASE == "function" else y, x.float().sum(-1, keepdim=True)).backward()
    optimizer.step()
    optimizer.zero_grad()
print(sum(weight.double().sum().item() for weight in model.parameters()))
