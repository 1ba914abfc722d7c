"""Saves a step that failed: its weights, its batch and its random state."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..diagnosis.moment import Moment
from ..runtime.tensors import size_in_bytes
from .events import Pass

_ROOM_TO_SPARE = 16  # times the weights: for ours, and two checkpoints with Adam's moments


def save_step(folder: Path, moment: Moment) -> None:
    """The folder appears whole or not at all. docs/watch.md describes its files."""
    if shutil.disk_usage(folder.parent).free < _ROOM_TO_SPARE * size_in_bytes(moment.weights):
        raise OSError("it could fill the disk, which the run's own checkpoints may need")
    partial = folder.with_name(f".{folder.name}.partial")
    partial.mkdir(parents=True, exist_ok=True)
    try:
        _write(partial, moment, [micro.of for micro in moment.batch])
        partial.replace(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write(folder: Path, moment: Moment, passes: list[Pass]) -> None:
    buffers = {".".join(filter(None, key)): value for key, value in moment.ranks[0].buffers.items()}
    save_file(_storable(moment.weights | buffers), folder / "weights.safetensors")
    batch = {
        f"{each.number}.{index}": constant.value
        for each in passes
        for index, constant in enumerate(each.tape.batch)
    }
    save_file(_storable(batch), folder / "batch.safetensors")
    random = {
        each.number: next((call.random for call in each.tape.calls if call.random), None) for each in passes
    }
    torch.save({"step": moment.step, "loss_scale": moment.loss_scale, "random": random}, folder / "state.pt")


def _storable(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors takes only dense tensors that share no memory."""
    storable, storages = {}, set()
    for name, tensor in tensors.items():
        dense = tensor.detach().to_dense().cpu().contiguous()
        storable[name] = dense.clone() if dense.untyped_storage().data_ptr() in storages else dense
        storages.add(dense.untyped_storage().data_ptr())
    return storable
