"""Small recipes that each hold one known hazard, and healthy ones that lean on CUDA's own rules."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, LENGTH, ROWS, CLASSES = 32, 16, 16, 4


class Classifier:
    """Sorts sequences by their mean, with `middle()` between two linear layers."""

    def middle(self):
        return nn.GELU()

    def build(self):
        model = nn.Sequential()
        model.first, model.middle = nn.Linear(WIDTH, WIDTH), self.middle()
        model.norm, model.last = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)
        return model

    def batches(self):
        generator = torch.Generator().manual_seed(0)
        centres = torch.randn(CLASSES, WIDTH, generator=generator)
        while True:
            labels = torch.randint(CLASSES, (ROWS,), generator=generator)
            yield 0.5 * centres[labels, None] + torch.randn(ROWS, LENGTH, WIDTH, generator=generator), labels

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]).mean(1), batch[1])


class Applying(nn.Module):
    """A module whose forward is `function(x, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def loud_linear(gain):
    layer = nn.Linear(WIDTH, WIDTH)
    layer.weight.data *= gain
    return layer


class LinearOverflow(Classifier):
    def middle(self):
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), loud_linear(3.6e5))


class GuardedOverflow(Classifier):
    def middle(self):
        def guarded(x, layer):
            with torch.autocast("cuda", enabled=False):
                return F.layer_norm(layer(x.to(layer.weight.dtype)), [WIDTH])

        return Applying(guarded, loud_linear(3.6e5))


class SilentSquare(Classifier):
    def middle(self):
        def normalise(x, layer):
            x = layer(x)
            return x * (x * x).mean(-1, keepdim=True).rsqrt()

        return Applying(normalise, loud_linear(500))


class MaskConstant(Classifier):
    def middle(self):
        def attend(x):
            future = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=x.device).triu(1)
            return (x @ x.mT).masked_fill(future, -1e9).softmax(-1) @ x

        return Applying(attend)


class Fp32Constant(Classifier):
    def middle(self):
        return Applying(lambda x: x * torch.linspace(0.5, 1.5, WIDTH, device=x.device))


class Spectrum(Classifier):
    def middle(self):
        return Applying(lambda x: torch.fft.rfft(x, n=2 * WIDTH)[..., :WIDTH].abs())


class ZeroGradient(Classifier):
    """A dead unit's gradient is zero, and Adam then divides it by eps alone."""

    def middle(self):
        layer = nn.Linear(WIDTH, WIDTH)
        layer.bias.data[0] = -100
        return nn.Sequential(layer, nn.ReLU())


class LostUpdates(Classifier):
    """Only a gain near 1 is trained, and bf16 has no number within 0.001 of 1."""

    def build(self):
        model = nn.Linear(WIDTH, WIDTH, bias=False)
        nn.init.ones_(model.weight)
        return model

    def loss(self, model, batch):
        return F.mse_loss(model(batch[0]), 0.95 * batch[0].sum(-1, keepdim=True).expand_as(batch[0]))


class Probabilities(Classifier):
    def loss(self, model, batch):
        chances = model(batch[0]).mean(1).sigmoid()
        return F.binary_cross_entropy(chances, F.one_hot(batch[1], CLASSES).to(chances))


class Recurrent(Classifier):
    def middle(self):
        lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2, dropout=0.2, batch_first=True)
        return Applying(lambda x, lstm, gru: gru(lstm(x)[0])[0], lstm, nn.GRU(WIDTH, WIDTH, batch_first=True))


class Convolutional(Classifier):
    def middle(self):
        return nn.Sequential(
            nn.Conv1d(LENGTH, LENGTH, 3, padding=1), nn.BatchNorm1d(LENGTH), nn.GroupNorm(4, LENGTH)
        )


class Attending(Classifier):
    def middle(self):
        return nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.3, batch_first=True)
