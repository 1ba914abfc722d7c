"""Speaker identification with an ECAPA-style encoder and an additive-margin softmax."""

from collections.abc import Iterable, Iterator
from random import Random
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from ...errors import InputError
from .. import options
from ..config import Config
from ..data import batching, spectra, speech
from ..data.batching import Batch, lengths, padded
from ..data.speech import Utterance
from ..modeling import fields
from ..modeling.notes import saved_dtype as saved_dtype
from ..modeling.pretrained import Pretrained
from ..modeling.tokens import Metrics
from .model import Ecapa, EcapaConfig

BATCH_SIZE = 16
SIZES: fields.Sizes = {
    "tiny": {
        "num_mel_bins": 40,
        "channels": 32,
        "dilations": [2, 3],
        "res2net_scale": 2,
        "bottleneck": 16,
        "embedding_size": 64,
    },
    "small": {"channels": 256},
    "base": {},
}


class Identification:
    def __init__(self, config: Config) -> None:
        self.corpus = speech.utterances(config, "speaker")
        speakers = sorted({utterance.label for utterance in self.corpus.training(Random(0))})
        if len(speakers) < 2:
            raise InputError(
                f"{self.corpus.name} has one speaker, and telling speakers apart takes two. "
                "If another column holds them, name it in data.speaker_column."
            )
        self._classes = {speaker: index for index, speaker in enumerate(speakers)}
        self.pretrained = Pretrained.named_in(config)
        self.model_config: Any
        if self.pretrained:
            self.model_config = fields.adjusted(config, self.pretrained.own_config(EcapaConfig))
        else:
            defaults = fields.size_preset(config, SIZES) | {"num_speakers": len(speakers)}
            self.model_config = fields.configured(config, EcapaConfig, defaults)
        if self.model_config.num_speakers < len(speakers):
            raise InputError(
                f"The model has {self.model_config.num_speakers} speakers, the data {len(speakers)}."
            )
        self._longest = max(
            round(options.number(config, "data.crop_seconds", 2) * speech.RATE / spectra.HOP), 1
        )

    def training(self, random: Random) -> Iterator[Utterance]:
        return self.corpus.training(random)

    def held_out(self) -> Iterator[Utterance]:
        known = [utterance for utterance in self.corpus.held_out() if utterance.label in self._classes]
        if not known:
            raise InputError(
                "No held-out utterance is by a training speaker, and only those can be identified."
            )
        return iter(known)

    def collate(self, utterances: list[Utterance], random: Random) -> Batch:
        crops = []
        for utterance in utterances:
            features = spectra.log_mel(utterance, self.model_config.num_mel_bins)
            start = random.randint(0, max(len(features) - self._longest, 0))
            crops.append(features[start : start + self._longest])
        return {
            "input_features": padded(crops, 0, np.float32, batching.FRAME_STEP),
            "frames": lengths(crops),
            "labels": torch.tensor([self._classes[utterance.label] for utterance in utterances]),
        }


def build(config: Config) -> nn.Module:
    task = Identification(config)
    return fields.instantiate(Ecapa, task.model_config, task.pretrained)


def batches(config: Config) -> Iterable[Batch]:
    task = Identification(config)
    return batching.training(config, task, task.collate, BATCH_SIZE)


def validation(config: Config) -> Iterable[Batch]:
    task = Identification(config)
    return batching.held_out(config, task, task.collate, BATCH_SIZE)


def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    logits = model(batch["input_features"], batch["frames"], batch["labels"])["logits"]
    return functional.cross_entropy(logits.float(), batch["labels"])


def evaluate(model: nn.Module, batch: Batch) -> Metrics:
    guesses = model(batch["input_features"], batch["frames"])["logits"].argmax(-1)
    return {"accuracy": (int((guesses == batch["labels"]).sum()), len(guesses))}


def data_source(config: Config) -> str:
    return speech.utterances(config, "speaker").name


def notes(config: Config) -> list[str]:
    return speech.utterances(config, "speaker").notes()


def prepare(config: Config) -> None:
    speech.check(speech.utterances(config, "speaker"))
