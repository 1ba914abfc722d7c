"""Recipes whose fault is easy to miss or to misplace, each beside healthy ones that look like it."""

import torch
import torch.nn.functional as F
from torch import nn


class Recipe:
    def build(self):
        return nn.Sequential(nn.Linear(12, 24), self.Middle(), nn.Linear(24, 3))

    def batches(self):
        mix = torch.randn(12, 3) / 3
        while True:
            x = torch.randn(32, 12)
            yield x, x @ mix

    def loss(self, model, batch):
        return F.mse_loss(model(batch[0]).float(), batch[1].float())


# Digits that one op loses, and a later one shows.


class _Angles(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula
        self.register_buffer("rates", 1 / 100 ** (torch.arange(8) / 8), persistent=False)

    def forward(self, length):
        return self.formula(torch.arange(length), self.rates)


class _Rotary(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.embed, self.angles, self.head = nn.Embedding(12, 16), _Angles(formula), nn.Linear(16, 12)
        self.query, self.key = nn.Parameter(torch.ones(16)), nn.Parameter(torch.ones(16))

    def forward(self, tokens):
        x, angles = self.embed(tokens), self.angles(tokens.shape[1])[None].repeat(1, 1, 2)[0]
        cos, sin = angles.cos(), angles.sin()
        q, k = ((v * cos + torch.cat([-v[8:], v[:8]]) * sin).to(x.dtype) for v in (self.query, self.key))
        return self.head((q @ k.T).softmax(-1) @ x)


class PositionsInAProduct:
    def angles(self, positions, rates):
        return (positions + 65536).float()[:, None] @ rates[None]

    def build(self):
        return _Rotary(self.angles)

    def batches(self):
        while True:
            yield torch.randint(12, (16, 16))

    def loss(self, model, tokens):
        return F.cross_entropy(model(tokens)[:, 1:].mT.float(), tokens[:, :-1])

    def promises(self):
        return {"future": False}  # its task is to copy the token before


class PositionsCast(PositionsInAProduct):
    def angles(self, positions, rates):
        return torch.outer((positions + 4000).type_as(rates), rates)


class FractionsCast(PositionsInAProduct):
    def angles(self, positions, rates):
        return (positions / 3 + 900.1).to(rates.dtype).float()[:, None] * rates.float()


class PositionsKeptWide(PositionsInAProduct):
    def angles(self, positions, rates):
        return (positions + 4000).float()[:, None] * rates


class EarlyPositions(PositionsInAProduct):
    def angles(self, positions, rates):
        return torch.outer(positions.type_as(rates), rates)


class _Offset(nn.Module):
    def forward(self, h):
        return h + 300.5


class OffsetBeforeANorm(Recipe):
    def Middle(self):
        return nn.Sequential(_Offset(), nn.LayerNorm(24))


# Gradients that are all zeros.


class _Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(24, 4, bias=False), nn.Linear(4, 24, bias=False)

    def forward(self, h):
        return h + self.up(self.between(self.down(h)))

    def between(self, h):
        return h


class Rounded(Recipe):
    class Middle(_Branch):
        def between(self, h):
            return (4 * h).round()


class BothFactorsZero(Recipe):
    class Middle(_Branch):
        def __init__(self):
            super().__init__()
            nn.init.zeros_(self.down.weight)
            nn.init.zeros_(self.up.weight)


class NeverActive(Recipe):
    class Middle(_Branch):
        def between(self, h):
            return F.relu(h - 100)


class OneOfAStackRounded(Recipe):
    class Middle(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([_Branch(), Rounded.Middle()])

        def forward(self, h):
            return self.layers[1](self.layers[0](h))


class OneFactorZero(Recipe):
    class Middle(_Branch):
        def __init__(self):
            super().__init__()
            nn.init.zeros_(self.up.weight)


class ZeroGate(Recipe):
    class Middle(_Branch):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.zeros(()))

        def between(self, h):
            return h * self.gate.tanh()


class ActiveLater(Recipe):
    class Middle(_Branch):
        calls = 0

        def between(self, h):
            self.calls += 1
            return F.relu(h - 100 * (self.calls < 4))


class Underflowing(Recipe):
    class Middle(_Branch):
        def between(self, h):
            return h * 1e-7 * 1e-7


class IdleExpert(Recipe):
    class Middle(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(_Branch() for _ in range(3))

        def forward(self, h):
            chosen = h[:, :2].argmax(-1, keepdim=True)
            return sum((chosen == number) * expert(h) for number, expert in enumerate(self.experts))


class KeyBiasAndSpareRows(Recipe):
    def promises(self):
        return {"rows": False}  # the batch is one sequence

    class Middle(nn.Module):
        def __init__(self):
            super().__init__()
            self.key, self.places = nn.Linear(24, 24), nn.Embedding(100, 24)

        def forward(self, h):
            h = h + self.places(torch.arange(len(h)))
            return (h @ self.key(h).T / 24).softmax(-1).to(h.dtype) @ h


# Buffers that are rebound.


class _Level(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.update, self.rate = recipe.update, recipe.rate
        recipe.hold(self)

    def forward(self, h):
        if self.training:
            self.level = self.update(self.level, h.detach().abs().mean(0), self.rate)
        return torch.tanh(h)


class Rebound(Recipe):
    rate = 1e-3

    def Middle(self):
        return _Level(self)

    def hold(self, module):
        module.register_buffer("level", torch.linspace(2.1, 3.3, 24))

    def update(self, level, seen, rate):
        return (1 - rate) * level + rate * seen


class TakesTheActivationsDtype(Rebound):
    def update(self, level, seen, rate):
        return level.to(seen.dtype).lerp(seen, rate)


class NeverRegistered(TakesTheActivationsDtype):
    def hold(self, module):
        module.level = torch.linspace(2.1, 3.3, 24)


class MadeAtTheFirstBatch(Rebound):
    def hold(self, module):
        module.register_buffer("level", None)

    def update(self, level, seen, rate):
        return seen + 2 if level is None else level.lerp(seen, rate)


class ReboundFast(TakesTheActivationsDtype):
    rate = 0.1


class ReboundWide(Rebound):
    def update(self, level, seen, rate):
        return level.float().lerp(seen.float(), rate)


class LatestValue(MadeAtTheFirstBatch):
    def update(self, level, seen, rate):
        return 1 + seen.mean() / 100


# Integer and bool buffers on several ranks.


class CountsItsRows(Recipe):
    """Every rank's counts add up to the same."""

    class Middle(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(24, dtype=torch.long))

        def forward(self, h):
            self.seen += h.argmax(-1).bincount(minlength=24)
            return h


class MarksItsRows(Recipe):
    class Middle(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(24, dtype=torch.bool))

        def forward(self, h):
            self.seen[h.argmax(-1)] = True
            return h


class CountsItsSteps(Recipe):
    class Middle(nn.BatchNorm1d):
        def __init__(self):
            super().__init__(24)
            self.counter = nn.Identity()
            self.counter.register_buffer("steps", torch.tensor(0))

        def forward(self, h):
            self.counter.steps += 1
            return super().forward(h)


# The best of several heads, which start almost alike.


class _Heads(nn.Module):
    def __init__(self, apart):
        super().__init__()
        self.body, self.heads = nn.Linear(12, 24), nn.ModuleList(nn.Linear(24, 3) for _ in range(4))
        for head in self.heads[1:]:
            head.weight.data = self.heads[0].weight.data + apart * head.weight.data
            head.bias.data = self.heads[0].bias.data.clone()

    def forward(self, x):
        h = self.body(x).tanh()
        return torch.stack([head(h) for head in self.heads], 1)


class BestByMin(Recipe):
    apart = 0.01

    def build(self):
        return _Heads(self.apart)

    def loss(self, model, batch):
        return self.best((model(batch[0]) - batch[1][:, None]).square().mean(-1)).float().mean()

    def best(self, errors):
        return errors.min(1).values


class BestByAmin(BestByMin):
    def best(self, errors):
        return errors.amin(1)


class BestBySort(BestByMin):
    def best(self, errors):
        return errors.sort(1).values[:, :2]


class BestByMinimum(BestByMin):
    def best(self, errors):
        return torch.minimum(errors[:, 0], errors[:, 1])


class BestByWhere(BestByMin):
    def best(self, errors):
        return torch.where(errors[:, 0] < errors[:, 1], errors[:, 0], errors[:, 1])


class BestByMask(BestByMin):
    def best(self, errors):
        is_best = errors == errors.amin(1, keepdim=True)
        return (errors * is_best).sum(1) / is_best.sum(1)


class BestForTheWholeBatch(BestByMin):
    def best(self, errors):
        return min(errors.mean(0))


class BestOfRoundedScores(BestByMin):
    """The heads are far apart, and an offset rounds their scores together."""

    apart = 1.0

    def best(self, errors):
        return errors.gather(1, (errors + 2000).argmin(1, keepdim=True))
