"""Speech recognition with the CTC loss."""

from itertools import groupby
from random import Random

import torch
from torch import nn
from torch.nn import functional

from ...errors import InputError
from .. import options
from ..config import Config
from ..data import speech, vocabulary
from ..data.batching import Batch, lengths, padded
from ..data.speech import Utterance
from ..modeling import fields
from ..modeling.error_rates import error_rates
from ..modeling.pretrained import tokenizer_for
from ..modeling.tokens import Metrics
from .task import BATCH_SIZE, Architecture, WaveformTask, model_inputs

REDUCTIONS = ("mean", "sum")


class Ctc(WaveformTask):
    def __init__(self, config: Config, architecture: Architecture) -> None:
        super().__init__(config, architecture, "text")
        if options.text(config, "model.tokenizer"):
            tokenizer = tokenizer_for(config, None)
        else:  # an encoder that has none gets a new head
            tokenizer = self.pretrained and self.pretrained.optional_tokenizer()
        if tokenizer:
            self.alphabet = vocabulary.adopted_alphabet(tokenizer)
        else:
            self.alphabet = vocabulary.characters(speech.spelling_sample(self.corpus))
        symbols = {"vocab_size": self.alphabet.size, "pad_token_id": self.alphabet.blank}
        self.configure({**symbols, "ctc_loss_reduction": "mean"})
        self._needs_new_head = not tokenizer and self.model_config.vocab_size != self.alphabet.size
        if self.pretrained and self._needs_new_head:
            self.model_config.vocab_size = self.alphabet.size
        vocabulary.check_fits(self.alphabet.size, self.model_config.vocab_size)
        # A pretrained model keeps the reduction that it was saved with.
        stored = self.model_config.ctc_loss_reduction
        self._is_summed = options.choice(config, "model.ctc_loss_reduction", REDUCTIONS, stored) == "sum"
        _forgives_misfits(config)

    def build(self) -> nn.Module:
        if self.pretrained and self._needs_new_head:
            model = self.pretrained.model(
                self.architecture.ctc_class, self.model_config, ignore_mismatched_sizes=True
            )
        else:
            model = fields.instantiate(self.architecture.ctc_class, self.model_config, self.pretrained)
        self.finish(model)
        return model

    def check(self) -> None:
        super().check()
        batch = self.collate(self.corpus.sample(BATCH_SIZE), Random(0))
        if (batch["label_lengths"] > batch["frames"]).all():
            raise InputError(
                f"{self.corpus.name}: the transcripts have more symbols than the model makes frames of their "
                "audio, so CTC can learn nothing. Check the data, or lower model.conv_stride."
            )

    def collate(self, utterances: list[Utterance], random: Random) -> Batch:
        inputs, frames = self.waveforms(utterances)
        labels = [self.alphabet.encode(utterance.label) for utterance in utterances]
        # A part of a batch must say what its symbols mean, and how many rows a sum runs over (0: a mean).
        summed_rows = len(labels) if self._is_summed else 0
        constants = {"blank": self.alphabet.blank, "space": self.alphabet.space, "summed_rows": summed_rows}
        return {
            **inputs,
            **{name: torch.full((len(labels),), value) for name, value in constants.items()},
            "frames": frames,
            "labels": padded(labels, self.alphabet.blank),
            "label_lengths": lengths(labels),
        }

    @staticmethod
    def loss(model: nn.Module, batch: Batch, config: Config) -> torch.Tensor:
        log_probabilities = model(**model_inputs(batch)).logits.float().log_softmax(-1).transpose(0, 1)
        tokens = batch["label_lengths"]
        losses = functional.ctc_loss(
            log_probabilities,
            batch["labels"],
            batch["frames"],
            tokens,
            blank=int(batch["blank"][0]),
            reduction="none",
            zero_infinity=_forgives_misfits(config),
        )
        summed_rows = batch["summed_rows"]
        return torch.where(summed_rows > 0, losses * summed_rows, losses / tokens.clamp(min=1)).mean()

    @staticmethod
    def weight(batch: Batch, config: Config) -> int:
        return len(batch["labels"])

    @staticmethod
    def evaluate(model: nn.Module, batch: Batch) -> Metrics:
        paths = model(**model_inputs(batch)).logits.argmax(-1).tolist()
        blank = int(batch["blank"][0])
        guesses = [
            [symbol for symbol, _ in groupby(path[:frames]) if symbol != blank]
            for path, frames in zip(paths, batch["frames"].tolist(), strict=True)
        ]
        references = [[symbol for symbol in row if symbol != blank] for row in batch["labels"].tolist()]
        return error_rates(zip(references, guesses, strict=True), int(batch["space"][0]))


def _forgives_misfits(config: Config) -> bool:
    """A transcript with more symbols than its audio has frames is no fault of the precision."""
    return options.flag(config, "model.ctc_zero_infinity", True)
