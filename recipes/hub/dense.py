"""The layers that a sentence-transformers checkpoint puts after its pooling."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...errors import InputError
from ..modeling.pretrained import Pretrained
from .pooling import SAVED_NAMES, saved_modules

# The recipe normalises last in any case.
BUILT_IN = ("Transformer", "Pooling", "Normalize")
_LIBRARY = "sentence_transformers.models"


class Dense(nn.Module):
    def __init__(self, saved: dict[str, Any], activation: nn.Module, normalises_first: bool) -> None:
        super().__init__()
        self.linear = nn.Linear(saved["in_features"], saved["out_features"], saved.get("bias", True))
        self.saved, self.activation, self.normalises_first = saved, activation, normalises_first

    def forward(self, pooled: Tensor) -> Tensor:
        if self.normalises_first:
            pooled = functional.normalize(pooled.float(), dim=-1)
        return self.activation(self.linear(pooled.to(self.linear.weight.dtype)))


def saved_layers(pretrained: Pretrained) -> nn.Sequential:
    layers, previous = nn.Sequential(), ""
    for kind, folder in saved_modules(pretrained):
        if kind == "Dense":
            layers.append(_dense(pretrained, folder, normalises_first=previous == "Normalize"))
        elif kind not in BUILT_IN:
            raise _refusal(pretrained, f"a {kind} module")
        previous = kind
    return layers


def _dense(pretrained: Pretrained, folder: str, normalises_first: bool) -> Dense:
    saved = pretrained.json(f"{folder}/config.json")
    if not saved:
        raise InputError(f"{pretrained.name} lists a Dense module, but has no {folder}/config.json.")
    name = saved.get("activation_function", "torch.nn.Tanh")
    activation = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
    if activation is None or saved.get("use_residual"):
        raise _refusal(pretrained, f"the kind of Dense module in {folder}")
    layer = Dense(saved, activation(), normalises_first)
    if pretrained.has_weights() and not layer.linear.weight.is_meta:
        if path := pretrained.file(f"{folder}/model.safetensors"):
            layer.load_state_dict(safetensors.torch.load_file(path))
        elif path := pretrained.file(f"{folder}/pytorch_model.bin"):
            layer.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
        else:
            raise InputError(f"{pretrained.name} lists a Dense module, but has no weights in {folder}.")
    return layer


def save_with_modules(model: Any, folder: str | Path, **options: Any) -> None:
    """Stands for `save_pretrained`, which knows nothing of the pooling and the layers after it."""
    own = {key: value for key, value in model.state_dict().items() if not key.startswith("after_pooling.")}
    type(model).save_pretrained(model, folder, **{"state_dict": own} | options)
    listed: list[dict[str, Any]] = []

    def add(kind: str, config: dict[str, Any] | None = None) -> Path:
        index = len(listed)
        path = f"{index}_{kind}" if index else ""
        listed.append({"idx": index, "name": str(index), "path": path, "type": f"{_LIBRARY}.{kind}"})
        if config:
            Path(folder, path).mkdir(exist_ok=True)
            Path(folder, path, "config.json").write_text(json.dumps(config))
        return Path(folder, path)

    add("Transformer")
    modes = {f"pooling_mode_{saved}": name == model.pooling for saved, name in SAVED_NAMES.items()}
    add("Pooling", {"word_embedding_dimension": getattr(model.config, "hidden_size", None), **modes})
    for layer in getattr(model, "after_pooling", ()):
        if layer.normalises_first:
            add("Normalize")
        safetensors.torch.save_file(layer.state_dict(), add("Dense", layer.saved) / "model.safetensors")
    add("Normalize")
    Path(folder, "modules.json").write_text(json.dumps(listed))


def _refusal(pretrained: Pretrained, what: str) -> InputError:
    return InputError(
        f"{pretrained.name} has {what}, which hf: cannot build. Write a recipe for it (`orchestrate init`)."
    )
