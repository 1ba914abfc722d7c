"""Builds a model without its weights: for planning, and for the ranks that only receive shards."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...recipes.loader import Recipe
from ..tap.patches import Patches


def build_skeleton(recipe: Recipe) -> nn.Module:
    """Each parameter goes to the meta device as it is registered. Buffers stay real."""
    register = nn.Module.register_parameter
    # One parameter may be registered twice, as a tie. Weak keys let its memory go in between.
    seen = WeakIdKeyDictionary()

    def register_empty(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if type(parameter) is nn.Parameter and not parameter.is_meta:
            empty = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
            empty.__dict__.update(parameter.__dict__)
            parameter = seen.setdefault(parameter, empty)
        register(module, name, parameter)

    with Patches({"torch.nn.Module.register_parameter": lambda _: register_empty}):
        model = recipe.build()
    replace_parameters(model, lambda parameter: torch.empty_like(parameter, device="meta"))
    return model


def replace_parameters(model: nn.Module, make: Callable[[nn.Parameter], Tensor]) -> None:
    """Gives every parameter other storage, keeping ties."""
    made: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter not in made:
                made[parameter] = nn.Parameter(make(parameter), parameter.requires_grad)
                made[parameter].__dict__.update(parameter.__dict__)  # such as a mark against weight decay
            setattr(module, name, made[parameter])
