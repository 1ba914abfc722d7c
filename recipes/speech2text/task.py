"""The batches and models of the speech2text recipe."""

from collections.abc import Iterable
from math import inf
from random import Random
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import AutoModelForSpeechSeq2Seq

from ...errors import InputError
from .. import options
from ..config import Config
from ..data import batching, speech, vocabulary
from ..data.batching import IGNORED, Batch, padded, presence
from ..data.spectra import log_mel
from ..data.speech import Utterance
from ..modeling import fields
from ..modeling.pretrained import Pretrained, tokenizer_for
from .model import SpeechTransformer, SpeechTransformerConfig

# The alphabet's blank, which only CTC needs, starts and ends a transcript.
END = vocabulary.BLANK


def _size(width: int, encoder_layers: int, decoder_layers: int, heads: int, inner: int) -> dict[str, int]:
    depths = {"encoder_layers": encoder_layers, "decoder_layers": decoder_layers}
    stack = {"attention_heads": heads, "ffn_dim": inner}
    both = {f"{side}_{field}": value for side in ("encoder", "decoder") for field, value in stack.items()}
    return {"d_model": width, **depths, **both}


SIZES = {
    "tiny": _size(64, 2, 2, 2, 128) | {"num_mel_bins": 40},
    "small": _size(256, 6, 3, 4, 1024),
    "base": {},
}


class Transcription:
    batch_size: int
    model_class: Any
    model_config: Any

    def __init__(self, config: Config, pretrained: Pretrained | None, heard_seconds: float = inf) -> None:
        self.config = config
        self.pretrained = pretrained
        self.corpus = speech.utterances(config, heard_seconds=heard_seconds)

    def build(self) -> nn.Module:
        return fields.instantiate(self.model_class, self.model_config, self.pretrained)

    def collate(self, utterances: list[Utterance], random: Random) -> Batch:
        raise NotImplementedError

    def training(self) -> Iterable[Batch]:
        return batching.training(self.config, self.corpus, self.collate, self.batch_size)

    def held_out(self) -> Iterable[Batch]:
        return batching.held_out(self.config, self.corpus, self.collate, self.batch_size)


class ByCharacters(Transcription):
    batch_size = 8
    model_class = SpeechTransformer

    def __init__(self, config: Config, pretrained: Pretrained | None) -> None:
        super().__init__(config, pretrained)
        self._alphabet = vocabulary.characters(speech.spelling_sample(self.corpus))
        for key, least in (("left_context", 0), ("right_context", 0), ("chunk_size", 1)):
            options.optional_count(config, f"model.{key}", least)
        if pretrained:
            self.model_config = fields.adjusted(config, pretrained.own_config(SpeechTransformerConfig))
        else:
            defaults = fields.size_preset(config, SIZES) | {"vocab_size": self._alphabet.size}
            self.model_config = fields.configured(config, SpeechTransformerConfig, defaults)
        vocabulary.check_fits(self._alphabet.size, self.model_config.vocab_size)
        self._guessed_share = options.share(
            config, "model.scheduled_sampling", self.model_config.scheduled_sampling
        )

    def collate(self, utterances: list[Utterance], random: Random) -> Batch:
        features = [log_mel(utterance, self.model_config.num_mel_bins) for utterance in utterances]
        longest = self.model_config.max_position_embeddings - 1
        letters = [self._alphabet.encode(utterance.label)[:longest] for utterance in utterances]
        batch = {
            "input_features": padded(features, 0, np.float32, batching.FRAME_STEP),
            "attention_mask": presence(features, batching.FRAME_STEP),
            "decoder_input_ids": padded([[END, *row] for row in letters], END),
            "labels": padded([[*row, END] for row in letters], IGNORED),
            "space": torch.full((len(letters),), self._alphabet.space),
        }
        if self._guessed_share:
            draws = np.random.default_rng(random.getrandbits(64)).random(batch["labels"].shape)
            batch["use_guess"] = torch.from_numpy(draws < self._guessed_share)
        return batch


class WithProcessor(Transcription):
    """A transformers speech-to-text model, with its own features and tokenizer."""

    batch_size = 4
    model_class = AutoModelForSpeechSeq2Seq

    def __init__(self, config: Config, pretrained: Pretrained) -> None:
        self._extractor, tokenizer = pretrained.feature_extractor(), tokenizer_for(config, pretrained)
        super().__init__(config, pretrained, getattr(self._extractor, "chunk_length", inf))
        self.model_config = fields.adjusted(config, pretrained.config())
        if not (self._extractor and tokenizer and self.model_config.is_encoder_decoder):
            raise InputError(f"{pretrained.name} is not a speech-to-text model with its processor's files.")
        self._vocabulary = vocabulary.adopted(tokenizer)

    def collate(self, utterances: list[Utterance], random: Random) -> Batch:
        rate, start = self._extractor.sampling_rate, self.model_config.decoder_start_token_id
        # Whisper's encoder takes exactly 30 seconds, and its extractor pads to that unless told otherwise.
        padding = {} if hasattr(self._extractor, "n_samples") else {"padding": True}
        signals = [utterance.waveform(rate) for utterance in utterances]
        features = self._extractor(signals, sampling_rate=rate, return_tensors="pt", **padding)
        longest = getattr(self.model_config, "max_target_positions", 1024)
        rows = [self._vocabulary.sentence(utterance.label, longest) for utterance in utterances]
        rows = [row[1:] if row[0] == start else row for row in rows]
        return {
            **features,
            "decoder_input_ids": padded([[start, *row[:-1]] for row in rows], self._vocabulary.pad),
            "labels": padded(rows, IGNORED),
        }


def transcription(config: Config) -> Transcription:
    pretrained = Pretrained.named_in(config)
    if pretrained and pretrained.model_type() != SpeechTransformerConfig.model_type:
        return WithProcessor(config, pretrained)
    return ByCharacters(config, pretrained)
