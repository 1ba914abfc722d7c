"""The layers that a sentence-transformers checkpoint puts after its pooling."""

from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...errors import InputError
from ..modeling.pretrained import Pretrained
from .pooling import saved_modules

# The recipe normalises last in any case.
BUILT_IN = ("Transformer", "Pooling", "Normalize")


class Dense(nn.Module):
    def __init__(self, saved: dict[str, Any], activation: nn.Module, normalises_first: bool) -> None:
        super().__init__()
        self.linear = nn.Linear(saved["in_features"], saved["out_features"], saved.get("bias", True))
        self.activation, self.normalises_first = activation, normalises_first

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


def _refusal(pretrained: Pretrained, what: str) -> InputError:
    return InputError(
        f"{pretrained.name} has {what}, which hf: cannot build. Write a recipe for it (`orchestrate init`)."
    )
