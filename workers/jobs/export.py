"""Writes a finished trial's weights in fp32, whole, in a form that needs nothing of ours to load."""

import copy
import shutil
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from ..runtime import ranks
from ..training.core import Trainer


@torch.no_grad()
def export_weights(trainer: Trainer, folder: Path) -> None:
    """Every rank must call this. Master weights are written where there are any."""
    parallel = trainer.parallel
    with ranks.alone():
        model = trainer.rerun.build() if trainer.ranks.first else nn.Module()
    model = copy.deepcopy(model) if model is trainer.model else model
    plain = dict(model.named_parameters())
    for name, parameter in parallel.parameters.items():
        whole = parallel.collect(name, trainer.updated.get(name, parameter).detach())
        if name in plain and whole is not None:
            plain[name].data = whole.to("cpu", torch.float32 if whole.is_floating_point() else whole.dtype)
    if not trainer.ranks.first:
        return
    modules = trainer.modules
    for name, module in model.named_modules():
        for key, buffer in modules[name]._buffers.items():
            if buffer is not None:
                module._buffers[key] = buffer.cpu().float() if buffer.is_floating_point() else buffer.cpu()
    partial = folder / "weights.partial"
    shutil.rmtree(partial, ignore_errors=True)
    _write(model, partial)
    shutil.rmtree(folder / "weights", ignore_errors=True)
    partial.rename(folder / "weights")


def _write(model: nn.Module, folder: Path) -> None:
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(folder)  # type: ignore[operator]
    else:
        folder.mkdir(parents=True)
        state = {
            key: value.clone().contiguous()
            for key, value in model.state_dict().items()
            if isinstance(value, torch.Tensor)
        }
        safetensors.torch.save_file(state, folder / "model.safetensors")
