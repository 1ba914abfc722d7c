"""Optimizers that each have their own loss, as a GAN's do. Each takes a turn at the batch."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import InputError
from ...recipes.loader import Recipe
from ..runtime.tensors import parameters_of


@dataclass(frozen=True)
class Turn:
    """A micro-batch, for the loss of one optimizer."""

    optimizer: int
    batch: Any


def turn_of(batch: Any) -> int:
    return batch.optimizer if isinstance(batch, Turn) else 0


def loss(recipe: Recipe, model: nn.Module, batch: Any) -> Tensor:
    if isinstance(batch, Turn):
        return recipe.loss(model, batch.batch, batch.optimizer)
    return recipe.loss(model, batch)


def owners(recipe: Recipe, optimizers: list[Optimizer], names: dict[Tensor, str]) -> dict[str, int]:
    """For each parameter, the turn whose gradient it takes. Empty where the optimizers share one loss."""
    found: dict[str, int] = {}
    turns = recipe.script.turns if recipe.script else range(recipe.losses)
    if not any(turns):
        return found
    for turn, optimizer in zip(turns, optimizers, strict=True):
        for name in (names[parameter] for parameter in parameters_of(optimizer)):
            if found.setdefault(name, turn) != turn:
                raise InputError(
                    f"{recipe.name}: optimizers {found[name]} and {turn} have their own losses, but both "
                    f"hold {name}. Give it to one of them."
                )
    return found


def unwrapped_loss(recipe: Recipe, owners: dict[str, int], model: nn.Module, batch: Any) -> Tensor:
    """The loss for a replay: its backward pass reaches only the parameters of the batch's optimizer."""
    if not isinstance(batch, Turn):
        return recipe.loss(model, batch)
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    others = [parameter for name, parameter in trained if owners.get(name) != batch.optimizer]
    for parameter in others:
        parameter.requires_grad_(False)
    try:
        return loss(recipe, model, batch)
    finally:
        for parameter in others:
            parameter.requires_grad_(True)
