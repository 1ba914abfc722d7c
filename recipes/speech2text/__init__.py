"""Speech recognition with an encoder and a decoder: our own small one, or a pretrained one like Whisper."""

from collections.abc import Iterable

import torch
from torch import nn

from ..config import Config
from ..data import speech
from ..data.batching import IGNORED, Batch
from ..modeling import lora, tokens
from ..modeling.error_rates import error_rates
from ..modeling.notes import about_weights
from ..modeling.notes import saved_dtype as saved_dtype
from .task import END, transcription

INPUTS = ("input_features", "input_values", "attention_mask", "decoder_input_ids", "use_guess")


def build(config: Config) -> nn.Module:
    return lora.adapted(config, transcription(config).build())


def batches(config: Config) -> Iterable[Batch]:
    return transcription(config).training()


def validation(config: Config) -> Iterable[Batch]:
    return transcription(config).held_out()


def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    return tokens.mean_loss(model(**_inputs(batch))["logits"], batch["labels"])


def weight(batch: Batch) -> int:
    return tokens.count(batch)


def evaluate(model: nn.Module, batch: Batch) -> tokens.Metrics:
    if "space" not in batch:
        return tokens.metrics(model(**_inputs(batch))["logits"], batch["labels"])
    output = model(**_inputs(batch), transcribe=True)
    pairs = zip(_spoken(batch["labels"]), _spoken(output["transcripts"]), strict=True)
    return tokens.metrics(output["logits"], batch["labels"]) | error_rates(pairs, int(batch["space"][0]))


def data_source(config: Config) -> str:
    return speech.utterances(config).name


def notes(config: Config) -> list[str]:
    task = transcription(config)
    return [*about_weights(config, task.model_class, task.model_config), *task.corpus.notes()]


def prepare(config: Config) -> None:
    speech.check(transcription(config).corpus)


def _inputs(batch: Batch) -> Batch:
    return {name: batch[name] for name in INPUTS if name in batch}


def _spoken(rows: torch.Tensor) -> list[list[int]]:
    return [row[: [*row, END].index(END)] for row in rows.masked_fill(rows == IGNORED, END).tolist()]
