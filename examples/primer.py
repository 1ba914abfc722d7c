"""A recipe of your own: a Primer-style language model (So et al. 2021) over the bytes of a text.

    orchestrate check examples/primer.py
    orchestrate check examples/primer.py data.path=corpus.txt model.width=128

It has what tends to break wrappers: a frozen projection that all blocks share, and a head tied to the
embedding. Its squared ReLU is what tends to break fp16.
"""

from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import nn
from torch.nn import functional

LENGTH = 64
HEADS = 2


class ConvolvedProjection(nn.Module):
    """A projection, and then a causal depthwise convolution over time."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width, bias=False)
        self.convolution = nn.Conv1d(width, width, 3, groups=width, bias=False)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        channels = self.convolution(functional.pad(self.linear(states).transpose(1, 2), (2, 0)))
        return channels.unflatten(1, (HEADS, -1)).transpose(2, 3).contiguous()


class Block(nn.Module):
    def __init__(self, width: int, shared: nn.Linear) -> None:
        super().__init__()
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value = (ConvolvedProjection(width) for _ in range(3))
        self.shared = shared
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(states)
        query, key, value = self.query(normed), self.key(normed), self.value(normed)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.shared(attended.transpose(1, 2).flatten(2))
        return states + self.down(self.up(self.feed_forward_norm(states)).relu().square())


class Primer(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(256, width), nn.Embedding(LENGTH, width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        nn.init.normal_(self.positions.weight, std=0.02)
        shared = nn.Linear(width, width, bias=False).requires_grad_(False)
        self.blocks = nn.ModuleList(Block(width, shared) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        states = self.embedding(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            states = block(states)
        return self.head(self.norm(states))


def build(config: Any) -> nn.Module:
    return Primer(config.model.get("width", 64), config.model.get("layers", 2))


def batches(config: Any) -> Iterator[torch.Tensor]:
    path = config.data.get("path")
    text = Path(path).read_bytes() if path else " ".join("".join(topics.values()).split()).encode()
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, LENGTH + 1, 1)
    generator, rows = torch.Generator().manual_seed(config.seed), config.train.get("batch_size", 8)
    while True:
        yield windows[torch.randint(len(windows), (rows,), generator=generator)].long()


def loss(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(model(batch[:, :-1]).float().flatten(0, 1), batch[:, 1:].flatten())
