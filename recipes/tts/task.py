"""The text-to-speech task: its model, its vocabulary and its batches of delayed audio tokens."""

from functools import cached_property, lru_cache
from random import Random
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import MusicgenDecoderConfig, T5Config, T5EncoderModel

from .. import options
from ..config import Config
from ..data import speech, vocabulary
from ..data.batching import IGNORED, Batch, padded, presence
from ..data.speech import Utterance
from ..data.vocabulary import Vocabulary
from ..modeling import fields
from ..modeling.pretrained import Pretrained, tokenizer_for
from .codec import FrameQuantizer
from .model import TextToSpeech, TextToSpeechConfig

LONGEST_TEXT = 256
TEXTS_REMEMBERED = 4096
ENCODERS = {
    "tiny": {"d_model": 48, "d_kv": 24, "num_heads": 2, "num_layers": 2, "d_ff": 96, "vocab_size": 300},
    "small": {"vocab_size": 8000},
    "base": {"d_model": 768, "num_heads": 12, "num_layers": 12, "d_ff": 3072},
}
DECODERS = {
    "tiny": {
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "ffn_dim": 128,
        "num_codebooks": 2,
        "vocab_size": 64,
        "max_position_embeddings": 1024,
    },
    "small": {
        "hidden_size": 256,
        "num_hidden_layers": 6,
        "num_attention_heads": 4,
        "ffn_dim": 1024,
        "vocab_size": 256,
    },
    "base": {"num_codebooks": 9, "vocab_size": 1024},
}


class Synthesis:
    def __init__(self, config: Config) -> None:
        self.corpus = speech.utterances(config)
        self._pretrained = Pretrained.named_in(config)
        self._is_whole = bool(
            self._pretrained and self._pretrained.model_type() == TextToSpeechConfig.model_type
        )
        self._tokenizer = tokenizer_for(config, self._pretrained)
        self.model_config: Any
        if self._pretrained and self._is_whole:
            self.model_config = self._pretrained.own_config(TextToSpeechConfig)
            fields.adjusted(config, self.model_config.text_encoder, "model.text_encoder")
            fields.adjusted(config, self.model_config.decoder)
        else:
            self.model_config = self._new_config(config)
        self._reuses_states = options.flag(config, "data.reuse_text_states", False)
        self._states_of = lru_cache(TEXTS_REMEMBERED)(self._encode_text)

    def build(self) -> Any:
        if not self._is_whole:
            return fields.instantiate(
                lambda settings: TextToSpeech(settings, self._new_encoder()), self.model_config
            )
        model = fields.instantiate(TextToSpeech, self.model_config, self._pretrained)
        model.text_encoder.requires_grad_(False)
        return model

    def collate(self, utterances: list[Utterance], random: Random) -> Batch:
        texts = [self._vocabulary.sentence(utterance.label, LONGEST_TEXT) for utterance in utterances]
        labels = padded(
            [delayed(self._codec.encode(utterance)) for utterance in utterances], IGNORED
        ).transpose(1, 2)
        # The embeddings have one row more than there are codes, for "no code here".
        nothing = self.model_config.decoder.vocab_size
        earlier = nn.functional.pad(labels[..., :-1], (1, 0), value=IGNORED)
        batch = {
            "attention_mask": presence(texts),
            "decoder_input_ids": earlier.masked_fill(earlier == IGNORED, nothing).contiguous(),
            "labels": labels.contiguous(),
        }
        if self._reuses_states:
            return batch | {
                "text_states": padded([self._states_of(tuple(text)) for text in texts], 0, np.float32)
            }
        return batch | {"input_ids": padded(texts, self._vocabulary.pad)}

    def _new_config(self, config: Config) -> TextToSpeechConfig:
        if self._pretrained:
            encoder = fields.adjusted(config, self._pretrained.config("t5"), "model.text_encoder")
        else:
            sized = {"vocab_size": len(self._tokenizer)} if self._tokenizer else {}
            encoder = fields.configured(
                config, T5Config, fields.size_preset(config, ENCODERS) | sized, "model.text_encoder"
            )
        unmarked = {"pad_token_id": None, "bos_token_id": None}
        decoder = fields.configured(
            config, MusicgenDecoderConfig, fields.size_preset(config, DECODERS) | unmarked
        )
        implementation = options.text(config, "model.attention")
        return TextToSpeechConfig(text_encoder=encoder, decoder=decoder, attn_implementation=implementation)

    def _new_encoder(self) -> nn.Module:
        # A random encoder stands for a pretrained one, so no seed changes it.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return fields.instantiate(T5EncoderModel, self.model_config.text_encoder, self._pretrained)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        if self._tokenizer:
            return vocabulary.adopted(self._tokenizer)
        return vocabulary.subwords(
            speech.sample_labels(self.corpus), self.model_config.text_encoder.vocab_size
        )

    @cached_property
    def _codec(self) -> FrameQuantizer:
        decoder = self.model_config.decoder
        return FrameQuantizer(
            self.corpus.sample(max(decoder.vocab_size // 4, 32)), decoder.num_codebooks, decoder.vocab_size
        )

    @cached_property
    def _encoder(self) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            return (self.build().text_encoder if self._is_whole else self._new_encoder()).eval()

    def _encode_text(self, text: tuple[int, ...]) -> np.ndarray:
        with torch.no_grad():
            return self._encoder(input_ids=torch.tensor([text])).last_hidden_state[0].numpy()


def delayed(codes: np.ndarray) -> np.ndarray:
    """Codebook k runs k frames late, so that it is predicted after the coarser codes of its own frame."""
    frames, codebooks = codes.shape
    pattern = np.full((frames + codebooks - 1, codebooks), IGNORED)
    for codebook in range(codebooks):
        pattern[codebook : codebook + frames, codebook] = codes[:, codebook]
    return pattern
