"""A recipe of your own: a UniLM-style prefix language model (Dong et al. 2019) over the bytes of a text.

    orchestrate check examples/prefix_lm.py
    orchestrate check examples/prefix_lm.py data.path=corpus.txt wrap=none,fsdp

Each row's prefix sees all of itself, and the rest is predicted from left to right. Rows predict different
numbers of tokens, so `weight` keeps the loss the same however a batch is split.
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

Batch = dict[str, torch.Tensor]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value, self.output = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, states: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        heads = self.query_key_value(self.attention_norm(states)).unflatten(-1, (3, HEADS, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, visible)
        states = states + self.output(attended.transpose(1, 2).flatten(2))
        return states + self.feed_forward(states)


class PrefixLanguageModel(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(256, width), nn.Embedding(LENGTH, width)
        self.segments = nn.Embedding(2, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens: torch.Tensor, prefix_lengths: torch.Tensor) -> torch.Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        in_prefix = places < prefix_lengths[:, None]
        visible = (places <= places[:, None]) | in_prefix[:, None, None, :]
        states = self.embedding(tokens) + self.positions(places) + self.segments(in_prefix.long())
        for block in self.blocks:
            states = block(states, visible)
        return self.head(states)


def build(config: Any) -> nn.Module:
    return PrefixLanguageModel(config.model.get("width", 64), config.model.get("layers", 2))


def batches(config: Any) -> Iterator[Batch]:
    path = config.data.get("path")
    text = Path(path).read_bytes() if path else " ".join("".join(topics.values()).split()).encode()
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, LENGTH + 1, 1)
    generator, rows = torch.Generator().manual_seed(config.seed), config.train.get("batch_size", 8)
    while True:
        tokens = windows[torch.randint(len(windows), (rows,), generator=generator)].long()
        prefix_lengths = torch.randint(1, LENGTH // 2, (rows,), generator=generator)
        # The prefix's last token is the first whose successor is still unseen.
        labels = tokens[:, 1:].masked_fill(torch.arange(LENGTH) < prefix_lengths[:, None] - 1, -100)
        yield {"tokens": tokens[:, :-1], "prefix_lengths": prefix_lengths, "labels": labels}


def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    logits = model(batch["tokens"], batch["prefix_lengths"])
    return functional.cross_entropy(logits.float().flatten(0, 1), batch["labels"].flatten())


def weight(batch: Batch) -> int:
    return int((batch["labels"] != -100).sum())
