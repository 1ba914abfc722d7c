"""What a user should know of a pretrained model before its trials start."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from ..config import Config
from .lora import Adapters
from .pretrained import Pretrained

MODULES_NAMED = 4


def about_weights(
    config: Config, model_class: Any, model_config: PreTrainedConfig, unused: tuple[str, ...] = ()
) -> list[str]:
    """Says which weights start out random, and what LoRA trains. `unused` modules do not matter."""
    pretrained = Pretrained.named_in(config)
    adapters = Adapters.asked_in(config)
    if pretrained is None:
        return []
    notes = []
    if pretrained.is_random:
        notes.append("Weights: all random (model.weights=random), so trained weights may behave otherwise")
    elif not pretrained.has_weights() and not Path(pretrained.name).is_dir():
        notes.append("Weights: not downloaded, as `plan` takes their sizes from the config")
    elif not pretrained.has_weights():
        notes.append("Weights: none in the folder. That serves `plan`; to train, set model.weights=random")
    elif new := [n for n in pretrained.lacking(model_class, model_config) if not n.startswith(unused)]:
        more = f" and {len(new) - MODULES_NAMED} more" if len(new) > MODULES_NAMED else ""
        notes.append(
            f"New random weights, which the checkpoint lacks: {', '.join(new[:MODULES_NAMED])}{more}"
        )
    return [*notes, str(adapters)] if adapters else notes


def saved_dtype(config: Config) -> str | None:
    """The name of the 16-bit dtype, where `from_pretrained` would give the user such weights."""
    pretrained = Pretrained.named_in(config)
    return pretrained.saved_dtype() if pretrained else None
