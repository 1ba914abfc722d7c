"""Weights, optimizer and scaler state that come from outside: `train.init_from`."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ...recipes.errors import InputError

_WEIGHT_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module")
_OPTIMIZER_KEYS = ("optimizer", "optimizer_state_dict", "optimizer_state", "optimizer_states", "optim")
_SCALER_KEYS = ("scaler", "scaler_state_dict", "grad_scaler", "MixedPrecision")
_WRAPPER_NAMES = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.")


@dataclass(frozen=True)
class Start:
    path: str
    weights: Mapping[str, Tensor]
    optimizer: Mapping[str, Any] | None = None
    scaler: Mapping[str, Any] | None = None


def read_start(path: str) -> Start:
    """A state_dict, a checkpoint that holds one, safetensors, or a folder as transformers saves it."""
    place = Path(path)
    if place.is_dir():
        files = sorted(place.glob("*.safetensors")) or sorted(place.glob("pytorch_model*.bin"))
        if not files:
            raise InputError(f"train.init_from: {path} holds no .safetensors or pytorch_model.bin file.")
        optimizer, scaler = (
            _read(place / name) if (place / name).exists() else None for name in ("optimizer.pt", "scaler.pt")
        )
        return Start(
            path, {key: value for file in files for key, value in _read(file).items()}, optimizer, scaler
        )
    stored = _read(place)
    weights = _first(stored, _WEIGHT_KEYS) or stored
    weights = {key: value for key, value in weights.items() if isinstance(value, Tensor)}
    return Start(path, weights, _first(stored, _OPTIMIZER_KEYS), _first(stored, _SCALER_KEYS))


def _first(stored: Mapping[str, Any], keys: tuple[str, ...]) -> Mapping[str, Any] | None:
    for key in keys:
        value = stored.get(key)
        value = value[0] if isinstance(value, list) and value else value
        if isinstance(value, Mapping):
            return value
    return None


def _read(path: Path) -> Mapping[str, Any]:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"train.init_from: {path} is not a file of plain tensors, and a pickle's code is never run. "
            "Save model.state_dict() or a safetensors file."
        ) from None
    except Exception as error:
        raise InputError(f"train.init_from: cannot read {path}: {error}") from None
    if not isinstance(stored, Mapping):
        raise InputError(f"train.init_from: {path} holds a {type(stored).__name__}, not a state_dict.")
    return stored


def load_weights(model: nn.Module, start: Start) -> None:
    own = model.state_dict(keep_vars=True)
    given = _without_wrappers(start.weights, set(own))
    loaded = {id(own[key]) for key in given if key in own}  # safetensors stores a tied weight once
    problems = {
        "missing": [
            key for key, value in own.items() if isinstance(value, Tensor) and id(value) not in loaded
        ],
        "unexpected": [key for key in given if key not in own],
        "of another shape": [key for key in given if key in own and given[key].shape != own[key].shape],
    }
    found = [f"{len(keys)} {what}, such as {keys[0]}" for what, keys in problems.items() if keys]
    if found:
        raise InputError(f"train.init_from: {start.path} does not fit the model. Keys: {'; '.join(found)}.")
    with torch.no_grad():
        for key, value in given.items():
            own[key].copy_(value)


def _without_wrappers(weights: Mapping[str, Tensor], wanted: set[str]) -> dict[str, Tensor]:
    renamed = dict(weights)
    for wrapper in _WRAPPER_NAMES:
        renamed = {key.replace(wrapper, ""): value for key, value in renamed.items()}
    for prefix in ("module.", "model."):  # DDP's, and a LightningModule's usual one
        if not wanted & set(renamed) and all(key.startswith(prefix) for key in renamed):
            renamed = {key.removeprefix(prefix): value for key, value in renamed.items()}
    return renamed
