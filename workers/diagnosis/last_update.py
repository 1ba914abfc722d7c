"""Works an optimizer's last update out from its state, so that a replay can have another in its place."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..runtime.subject import Subject


@dataclass(frozen=True)
class LastUpdate:
    """Of one weight, whole and on the host."""

    name: str
    rate: float
    momentum: Tensor
    gradient: Tensor  # of the present step
    root: Tensor | None  # of Adam's second moment, with its eps

    @property
    def taken(self) -> Tensor:
        return self.rate * (self.momentum if self.root is None else self.momentum / self.root)


Change = Callable[[LastUpdate], Tensor | None]  # what to add to the weight


def last_updates(subject: Subject, gradient_scale: float) -> Iterator[LastUpdate]:
    """For Adam, and for SGD with momentum. Every rank must go through all of them."""
    groups = {w: (each, g) for each in subject.optimizers for g in each.param_groups for w in g["params"]}
    own = {}
    for name, weight in subject.updated.items():
        if (
            weight in groups
            and weight.grad is not None
            and not (weight.grad.is_sparse or weight.is_complex())
        ):
            optimizer, group = groups[weight]
            if figures := _figures(optimizer.state.get(weight, {}), group, weight):
                own[name] = figures
    known = {name: figures for theirs in subject.ranks.gather(own) for name, figures in theirs.items()}
    for name, (keys, rate, corrections, eps) in known.items():
        tensors: list[Tensor | None] = [None] * (1 + len(keys))
        if name in own:
            weight = subject.updated[name]
            tensors = [weight.grad, *(groups[weight][0].state[weight][key] for key in keys)]
        whole = [subject.parallel.collect(name, tensor) for tensor in tensors]
        if all(tensor is not None for tensor in whole):
            gradient, first, *second = (each.detach().to("cpu", torch.float32) for each in whole)  # type: ignore[union-attr]
            root = (second[0] / corrections[1]).sqrt() + eps if second else None
            yield LastUpdate(name, rate, first / corrections[0], gradient / gradient_scale, root)


def _figures(
    state: dict[str, Any], group: dict[str, Any], weight: Tensor
) -> tuple[list[str], float, list[float], float] | None:
    """The keys of its moments, its rate, their bias corrections, and its eps."""

    def holds(key: str) -> bool:
        value = state.get(key)
        return isinstance(value, Tensor) and value.shape == weight.shape and value.is_floating_point()

    rate = float(group.get("lr") or 0.0)
    if holds("exp_avg") and holds("exp_avg_sq") and "step" in state and isinstance(group.get("eps"), float):
        second = "max_exp_avg_sq" if holds("max_exp_avg_sq") else "exp_avg_sq"
        corrections = [1 - float(beta) ** float(state["step"]) for beta in group.get("betas", (0, 0))]
        return ["exp_avg", second], rate, corrections, group["eps"]
    return (["momentum_buffer"], rate, [1.0], 0.0) if holds("momentum_buffer") else None
