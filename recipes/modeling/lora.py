"""`model.lora=RANK`: freezes a pretrained model and trains low-rank adapters in it, through peft."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from ...errors import InputError
from .. import extras, options
from ..config import Config


@dataclass(frozen=True)
class Adapters:
    rank: int
    alpha: int
    dropout: float
    targets: tuple[str, ...]  # empty for every linear layer but the head

    @classmethod
    def asked_in(cls, config: Config) -> "Adapters | None":
        rank = options.optional_count(config, "model.lora", least=0)
        if not rank:
            return None
        if not options.text(config, "model.pretrained"):
            raise InputError("model.lora adapts a pretrained model. Name one in model.pretrained.")
        extras.require("lora", "model.lora")
        targets = options.lookup(config, "model.lora_targets", ())
        return cls(
            rank,
            options.count(config, "model.lora_alpha", 2 * rank),
            options.share(config, "model.lora_dropout", 0),
            tuple(map(str, targets if isinstance(targets, list | tuple) else [targets])),
        )

    def __str__(self) -> str:
        targets = ", ".join(self.targets) or "every linear layer but the head"
        return f"LoRA: rank {self.rank}, alpha {self.alpha}, on {targets}"


def adapted(config: Config, model: Any, trained_whole: Sequence[str] = ()) -> nn.Module:
    """The model in a PeftModel, or itself without `model.lora`. Modules with new weights train whole."""
    adapters = Adapters.asked_in(config)
    if adapters is None:
        return model
    import peft

    whole = _outermost([*trained_whole, *getattr(model, "new_modules", ())])
    layers = {name: layer for name, layer in model.named_modules() if not _is_within(name, whole)}
    targets = _named(layers, adapters.targets) if adapters.targets else _linear(layers, model)
    settings = peft.LoraConfig(
        r=adapters.rank,
        lora_alpha=adapters.alpha,
        lora_dropout=adapters.dropout,
        target_modules=targets,
        modules_to_save=whole or None,
        fan_in_fan_out=isinstance(layers[targets[0]], Conv1D),
    )
    try:
        return peft.get_peft_model(model, settings)
    except ValueError as error:
        raise InputError(f"model.lora: {' '.join(str(error).split()):.300}") from None


def _linear(layers: dict[str, nn.Module], model: Any) -> list[str]:
    """A layer that the recipe froze may never run, and its adapter would then have no gradient."""
    head = model.get_output_embeddings()
    found = [
        name
        for name, layer in layers.items()
        if isinstance(layer, nn.Linear | Conv1D) and layer.weight.requires_grad and layer is not head
    ]
    if not found:
        raise InputError("model.lora: the model has no linear layer. Name others in model.lora_targets.")
    return found


def _named(layers: dict[str, nn.Module], endings: Sequence[str]) -> list[str]:
    found = []
    for ending in endings:
        matching = [name for name in layers if f".{name}".endswith(f".{ending}")]
        if not matching:
            raise InputError(f'model.lora_targets: no module\'s name ends in "{ending}".')
        found += matching
    return found


def _is_within(name: str, parents: Sequence[str]) -> bool:
    return any(f"{name}.".startswith(f"{parent}.") for parent in parents)


def _outermost(names: Sequence[str]) -> list[str]:
    return sorted({name for name in names if not _is_within(name.rpartition(".")[0], names)})
