"""How much of an update is lost because the weights' format cannot hold so small a change."""

from collections import defaultdict

import torch
from torch import Tensor

from ..records import UpdateCheck
from ..tensors import local
from ..training.core import Trainer


def copy_weights(trainer: Trainer) -> dict[str, Tensor]:
    return {name: local(p.detach()).clone() for name, p in trainer.updated.items() if p.grad is not None}


def check_update(trainer: Trainer, before: dict[str, Tensor], step: int) -> UpdateCheck:
    """Every rank must call this, after the update and before the gradients are dropped."""
    names = list(trainer.parallel.parameters)
    counts = torch.zeros(len(names), 2, dtype=torch.float64, device=trainer.ranks.device)
    for index, name in enumerate(names):
        if name in before:
            weights = trainer.updated[name]
            assert weights.grad is not None
            pushed = local(weights.grad.to_dense() if weights.grad.is_sparse else weights.grad).bool()
            stuck = pushed & (local(weights.detach()) == before[name])
            counts[index] = torch.stack([stuck.count_nonzero(), pushed.count_nonzero()])
    by_module: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for name, (stuck_count, pushed_count) in zip(names, trainer.ranks.total(counts).tolist(), strict=True):
        totals = by_module[name.rpartition(".")[0]]
        totals[0] += stuck_count
        totals[1] += pushed_count
    lost, total = (sum(totals[index] for totals in by_module.values()) for index in (0, 1))
    worst = max(by_module, key=lambda module: by_module[module][0] ** 2 / max(by_module[module][1], 1))
    worst_lost = by_module[worst][0] / max(by_module[worst][1], 1)
    return UpdateCheck(step, lost / total if total else 1.0, total > lost, worst, worst_lost)
