"""What both objectives need: the model's config, and waveforms padded as the model expects them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import Wav2Vec2FeatureExtractor

from .. import options
from ..config import Config
from ..data import speech
from ..data.batching import Batch
from ..data.speech import Utterance
from ..modeling import fields
from ..modeling.pretrained import Pretrained

BATCH_SIZE = 8
FEWEST_FRAMES = 2

# Three wide strides in place of seven narrow ones: at this size the front end would be most of the work.
TINY = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 128,
    "conv_dim": (32, 64, 64),
    "conv_kernel": (80, 4, 4),
    "conv_stride": (40, 4, 4),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 4,
    "layerdrop": 0.0,
    "attention_dropout": 0.0,
    "activation_dropout": 0.0,
    "mask_time_length": 2,
    "mask_time_min_masks": 0,
    "num_codevectors_per_group": 32,
    "codevector_dim": 32,
    "proj_codevector_dim": 32,
    "num_negatives": 10,
}
SMALL = {
    "hidden_size": 256,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "intermediate_size": 1024,
    "conv_dim": (128,) * 7,
}


@dataclass(frozen=True)
class Architecture:
    config_class: Any  # None takes a pretrained model of any family
    ctc_class: Any
    pretraining_class: Any
    sizes: fields.Sizes
    finish: Callable[[Any], None] = lambda model: None


class WaveformTask:
    def __init__(self, config: Config, architecture: Architecture, label: str | None) -> None:
        self.config = config
        self.architecture = architecture
        self.corpus = speech.utterances(config, label)
        self.pretrained = Pretrained.named_in(config)
        self.model_config: Any = None
        stored = self.pretrained.feature_extractor() if self.pretrained else None
        self._extractor = stored or Wav2Vec2FeatureExtractor(return_attention_mask=True)
        # Convolution libraries prepare a kernel for each new length, so give them few lengths.
        self._padding_step = None if stored else speech.RATE // 4

    def configure(self, defaults: Mapping[str, Any]) -> None:
        config_class = self.architecture.config_class
        if self.pretrained:
            stored = self.pretrained.config(*([config_class.model_type] if config_class else []))
            self.model_config = fields.adjusted(self.config, stored)
        else:
            preset = fields.size_preset(self.config, self.architecture.sizes)
            # transformers' default, a group norm, takes its statistics over the padding too.
            settings = {"feat_extract_norm": "layer", **preset, **defaults}
            self.model_config = fields.configured(self.config, config_class, settings)

    def check(self) -> None:
        speech.check(self.corpus)

    def finish(self, model: Any) -> None:
        if options.flag(self.config, "model.freeze_feature_encoder", False):
            model.freeze_feature_encoder()
        # transformers asks for the waveform's gradient, a costly one that only its own checkpointing needs.
        model.base_model.feature_extractor._requires_grad = False
        self.architecture.finish(model)

    def waveforms(self, utterances: list[Utterance]) -> tuple[Batch, torch.Tensor]:
        """The model's inputs, and how many of its output frames belong to each row."""
        # SpecAugment refuses a batch that is shorter than one of its spans.
        shortest = self._samples_for(max(FEWEST_FRAMES, self.model_config.mask_time_length + 1))
        rate = self._extractor.sampling_rate
        signals = [utterance.waveform(rate) for utterance in utterances]
        signals = [np.pad(signal, (0, max(shortest - len(signal), 0))) for signal in signals]
        features = self._extractor(
            signals,
            sampling_rate=rate,
            padding=True,
            pad_to_multiple_of=self._padding_step,
            return_tensors="np",
        )
        inputs = {name: torch.from_numpy(values) for name, values in features.items()}
        # Models trained without a mask take the padding for silence, and so does transformers' loss.
        masked = "attention_mask" in inputs
        samples = [len(signal) if masked else inputs["input_values"].shape[1] for signal in signals]
        return inputs, torch.tensor([self.frames_in(count) for count in samples])

    def frames_in(self, samples: int) -> int:
        for kernel, stride in self._convolutions():
            samples = (samples - kernel) // stride + 1
        return samples

    def _samples_for(self, frames: int) -> int:
        for kernel, stride in reversed(self._convolutions()):
            frames = (frames - 1) * stride + kernel
        return frames

    def _convolutions(self) -> list[tuple[int, int]]:
        model_config = self.model_config
        layers = list(zip(model_config.conv_kernel, model_config.conv_stride, strict=True))
        if getattr(model_config, "add_adapter", False):
            # An adapter layer pads by one frame at each end.
            adapter = (model_config.adapter_kernel_size - 2, model_config.adapter_stride)
            layers += [adapter] * model_config.num_adapter_layers
        return layers


def model_inputs(batch: Batch) -> Batch:
    return {name: batch[name] for name in ("input_values", "attention_mask") if name in batch}
