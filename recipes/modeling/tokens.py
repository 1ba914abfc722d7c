"""Cross-entropy over tokens, and its held-out metrics."""

import torch
from torch.nn import functional

from ..data.batching import IGNORED, Batch

Metrics = dict[str, tuple[float, float]]


def mean_loss(logits: torch.Tensor, labels: torch.Tensor, smoothing: float = 0.0) -> torch.Tensor:
    return functional.cross_entropy(
        logits.float().flatten(0, -2), labels.flatten(), ignore_index=IGNORED, label_smoothing=smoothing
    )


def count(batch: Batch) -> int:
    return int((batch["labels"] != IGNORED).sum())


def metrics(logits: torch.Tensor, labels: torch.Tensor) -> Metrics:
    tokens = int((labels != IGNORED).sum())
    return {
        "log_perplexity": (float(mean_loss(logits, labels)) * tokens, tokens),
        "token_accuracy": (int((logits.argmax(-1) == labels).sum()), tokens),
    }
