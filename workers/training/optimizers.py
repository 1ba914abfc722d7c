"""Makes the optimizer on the user's own model, then points it at what is really updated."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import CannotRun
from ...recipes.loader import Recipe, needs_a_closure
from ..precision.rounding_optimizers import AdamWKahan, AdamWStochastic
from ..runtime.tensors import parameters_of
from ..schema.spec import Spec, Train

_KINDS: dict[str, type[torch.optim.AdamW]] = {
    "adamw": torch.optim.AdamW,
    "adamw-fused": torch.optim.AdamW,
    "adamw-kahan": AdamWKahan,
    "adamw-stochastic": AdamWStochastic,
}


def create(recipe: Recipe, model: nn.Module, spec: Spec) -> list[Optimizer]:
    """Called before sharding, so that parameter groups are chosen by the user's own names and shapes."""
    train = spec.train
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizers = recipe.optimizers(model) or [torch.optim.AdamW(trained, lr=train.lr)]
    if train.optimizer is not None:
        # Of several, such as Muon beside AdamW, those of another kind stay as they are.
        chosen = [one for one in optimizers if isinstance(one, torch.optim.Adam)] or optimizers
        optimizers = [_converted(one, train.optimizer) if one in chosen else one for one in optimizers]
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    if spec.force_lr:  # groups keep their ratios
        highest = max(float(group["lr"]) for group in groups)
        for group in groups:
            group["lr"] = train.lr * (float(group["lr"]) / highest if highest else 1.0)
    for optimizer in optimizers:
        _configure(optimizer, train)
    return optimizers


def _configure(optimizer: Optimizer, train: Train) -> None:
    for group in optimizer.param_groups:
        if train.eps is not None and isinstance(group.get("eps"), float):
            group["eps"] = train.eps
        # A group that the recipe exempts from decay stays exempt.
        if train.weight_decay is not None and (group.get("weight_decay") or len(optimizer.param_groups) == 1):
            group["weight_decay"] = train.weight_decay
        # The default on a GPU but for Adafactor, and its temporaries are part of the peak there.
        if group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = not isinstance(optimizer, torch.optim.Adafactor)


def step(optimizer: Optimizer) -> None:
    try:
        optimizer.step()
    except Exception as error:
        # Some, like SAM, declare their closure optional, and then insist on it or call None.
        if "closure" in str(error).lower() or "'NoneType' object is not callable" in str(error):
            raise needs_a_closure(optimizer) from error
        raise


def step_count(count: float | Tensor, optimizer: Optimizer, parameter: Tensor) -> Tensor:
    """A stored count of steps, on the device where the optimizer keeps it."""
    first = optimizer.param_groups[0]
    device = parameter.device if first.get("fused") or first.get("capturable") else "cpu"
    return count.to(device) if isinstance(count, Tensor) else torch.tensor(float(count), device=device)


def _converted(own: Optimizer, name: str) -> Optimizer:
    """The kind of AdamW that `train.optimizer` names, with the groups, settings and hooks of `own`."""
    if type(own) is torch.optim.Adam:
        if any(g["weight_decay"] and not g.get("decoupled_weight_decay") for g in own.param_groups):
            raise CannotRun(
                f"train.optimizer={name} would change what the recipe's Adam does, as that adds its weight "
                "decay to the gradient. Use AdamW in optimizer(), or leave train.optimizer unset."
            )
    elif type(own) not in _KINDS.values():
        raise CannotRun(
            f"train.optimizer={name} replaces only AdamW, and the recipe's optimizer is "
            f"{type(own).__name__}. Leave train.optimizer unset."
        )
    changes: dict[str, Any] = {"fused": None, "capturable": False, "decoupled_weight_decay": True}
    if name == "adamw-fused":
        changes |= {"fused": True, "foreach": None}
    for settings in (own.defaults, *own.param_groups):
        settings.update(changes)
    converted = _rebuilt(own, _KINDS[name])
    converted.state.update(own.state)
    return converted


def rebind(optimizer: Optimizer, replacements: Mapping[Tensor, Tensor]) -> Optimizer:
    """Swaps each parameter for its shard or master copy, and drops those that another rank updates."""
    if all(replacements.get(p) is p for p in parameters_of(optimizer)) and not optimizer.state:
        return optimizer
    for group in optimizer.param_groups:
        group["params"] = [replacements[p] for p in group["params"] if p in replacements]
    if optimizer.state:  # some, like Adagrad, make their state at once
        return _rebuilt(optimizer, type(optimizer))
    return optimizer


def _rebuilt(optimizer: Optimizer, kind: type[Optimizer]) -> Optimizer:
    """A new optimizer with the same groups, settings and hooks."""
    accepted = inspect.signature(kind).parameters
    settings = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    rebuilt = kind(optimizer.param_groups, **settings)
    vars(rebuilt).update({key: hooks for key, hooks in vars(optimizer).items() if key.endswith("_hooks")})
    return rebuilt
