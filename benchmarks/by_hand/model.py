"""The recipe that every way of sweeping trains: three transformer blocks that reverse a sequence."""

import torch
from torch import nn

VOCABULARY, LENGTH, WIDTH = 64, 32, 64


class Reverser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(3)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(tokens) + self.positions.weight
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def build():
    return Reverser()


def batches():
    while True:
        yield torch.randint(VOCABULARY, (8, LENGTH))


def loss(model, tokens):
    return nn.functional.cross_entropy(
        model(tokens).flatten(0, 1), tokens.flip(1).flatten(), label_smoothing=0.1
    )
