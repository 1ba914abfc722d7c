"""wav2vec 2.0: speech recognition with CTC, or masked contrastive pre-training."""

from typing import Any

from transformers import Wav2Vec2Config, Wav2Vec2ForCTC, Wav2Vec2ForPreTraining

from .waveform.recipe import WaveformRecipe
from .waveform.task import SMALL, TINY, Architecture

SIZES = {"tiny": TINY, "small": SMALL, "base": {}}

_recipe = WaveformRecipe(Architecture(Wav2Vec2Config, Wav2Vec2ForCTC, Wav2Vec2ForPreTraining, SIZES))


def __getattr__(function: str) -> Any:
    """build(), batches() and the rest."""
    return getattr(_recipe, function)
