"""wav2vec 2.0 with Conformer blocks: speech recognition with CTC, or masked contrastive pre-training."""

from typing import Any

import torch
from transformers import Wav2Vec2ConformerConfig, Wav2Vec2ConformerForCTC, Wav2Vec2ConformerForPreTraining

from ..errors import InputError, suggestion
from .modeling.positions import sinusoids
from .waveform.recipe import WaveformRecipe
from .waveform.task import SMALL, TINY, Architecture

POSITIONS = ("absolute", "relative", "rotary")
SIZES = {
    # A block has two feed-forward modules, so each is half as wide as wav2vec2's.
    "tiny": TINY | {"intermediate_size": 64, "conv_depthwise_kernel_size": 7, "max_source_positions": 1024},
    "small": SMALL,
    "base": {},
}


def _arrange_positions(model: Any) -> None:
    encoder, kind = model.wav2vec2_conformer.encoder, model.config.position_embeddings_type
    if kind is not None and kind not in POSITIONS:
        raise InputError(
            f'model.position_embeddings_type: "{kind}" is unknown. {suggestion(kind, POSITIONS)}'
        )
    # transformers builds this convolution but never calls it, and DDP would wait for its gradient.
    encoder.pos_conv_embed.requires_grad_(False)
    if kind == "absolute":
        encoder.register_forward_pre_hook(_add_sinusoids)


def _add_sinusoids(encoder: torch.nn.Module, arguments: tuple) -> tuple:
    states, *others = arguments
    return (states + sinusoids(states.shape[1], states.shape[2], like=states), *others)


_recipe = WaveformRecipe(
    Architecture(
        Wav2Vec2ConformerConfig,
        Wav2Vec2ConformerForCTC,
        Wav2Vec2ConformerForPreTraining,
        SIZES,
        _arrange_positions,
    )
)


def accepted() -> dict[str, str]:
    return {
        "padding": "transformers' Conformer has no setting that masks its convolution, and is kept as it is."
    }


def __getattr__(function: str) -> Any:
    """build(), batches() and the rest."""
    return getattr(_recipe, function)
