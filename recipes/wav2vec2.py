"""wav2vec 2.0: speech recognition with CTC, or masked contrastive pre-training."""

from transformers import Wav2Vec2Config, Wav2Vec2ForCTC, Wav2Vec2ForPreTraining

from .waveform.recipe import WaveformRecipe
from .waveform.task import SMALL, TINY, Architecture

SIZES = {"tiny": TINY, "small": SMALL, "base": {}}

_recipe = WaveformRecipe(Architecture(Wav2Vec2Config, Wav2Vec2ForCTC, Wav2Vec2ForPreTraining, SIZES))

build = _recipe.build
batches = _recipe.batches
validation = _recipe.validation
loss = _recipe.loss
weight = _recipe.weight
evaluate = _recipe.evaluate
data_source = _recipe.data_source
prepare = _recipe.prepare
