"""How an embedding model makes one vector of a sentence's states, as sentence-transformers saves it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.models.auto import modeling_auto

from ...errors import InputError
from .. import options
from ..config import Config
from ..modeling.pretrained import Pretrained


def _at(states: Tensor, positions: Tensor) -> Tensor:
    return states[torch.arange(len(states), device=states.device), positions]


# Each takes states (rows, tokens, width) and their mask, with padding on either side.
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": lambda states, mask: (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True),
    "cls": lambda states, mask: _at(states, mask.argmax(1)),
    "last": lambda states, mask: _at(states, mask.cumsum(1).argmax(1)),
    "max": lambda states, mask: states.masked_fill(mask[..., None] == 0, -torch.inf).amax(1),
}
SAVED_NAMES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last", "max_tokens": "max"}


def saved_modules(pretrained: Pretrained) -> list[tuple[str, str]]:
    """The kind, such as Pooling, and the folder of each module in the checkpoint's modules.json."""
    listed = pretrained.json("modules.json") or []
    return [(module.get("type", "").rpartition(".")[2], module.get("path", "")) for module in listed]


def pooling_of(pretrained: Pretrained, model_config: Any, config: Config) -> str:
    if options.lookup(config, "model.pooling") is not None:
        return options.choice(config, "model.pooling", POOLINGS, "")
    folder = dict(saved_modules(pretrained)).get("Pooling")
    saved = pretrained.json(f"{folder}/config.json") if folder else None
    if not saved:
        family = model_config.model_type
        is_decoder = family in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        return (
            "last" if is_decoder and family not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES else "mean"
        )
    flagged = [
        key.removeprefix("pooling_mode_") for key in saved if key.startswith("pooling_mode_") and saved[key]
    ]
    modes = saved.get("pooling_mode") or flagged
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    mode = SAVED_NAMES.get(mode, mode)
    if mode not in POOLINGS:
        raise InputError(
            f"{pretrained.name} pools by {mode}. Set model.pooling to one of {', '.join(POOLINGS)}."
        )
    return mode
