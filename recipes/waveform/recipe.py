"""The recipe functions of wav2vec2 and its relatives, for either objective."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .. import options
from ..config import Config
from ..data import batching
from ..data.batching import Batch
from ..modeling import lora
from ..modeling.notes import about_weights, saved_dtype
from ..modeling.tokens import Metrics
from .contrastive import Contrastive
from .ctc import Ctc
from .task import BATCH_SIZE, Architecture

OBJECTIVES: dict[str, Any] = {"ctc": Ctc, "pretrain": Contrastive}


class WaveformRecipe:
    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture

    def build(self, config: Config) -> nn.Module:
        return lora.adapted(config, self._task(config).build())

    def batches(self, config: Config) -> Iterable[Batch]:
        task = self._task(config)
        return batching.training(config, task.corpus, task.collate, BATCH_SIZE)

    def validation(self, config: Config) -> Iterable[Batch]:
        task = self._task(config)
        return batching.held_out(config, task.corpus, task.collate, BATCH_SIZE)

    def loss(self, model: nn.Module, batch: Batch, config: Config) -> torch.Tensor:
        return _objective(config).loss(model, batch, config)

    def weight(self, batch: Batch, config: Config) -> int:
        return _objective(config).weight(batch, config)

    def evaluate(self, model: nn.Module, batch: Batch, config: Config) -> Metrics:
        return _objective(config).evaluate(model, batch)

    def data_source(self, config: Config) -> str:
        return self._task(config).corpus.name

    def notes(self, config: Config) -> list[str]:
        task, classes = self._task(config), self._architecture
        model_class = classes.ctc_class if isinstance(task, Ctc) else classes.pretraining_class
        return [*about_weights(config, model_class, task.model_config), *task.corpus.notes()]

    def saved_dtype(self, config: Config) -> str | None:
        return saved_dtype(config)

    def settings_of(self, weights: list[str]) -> dict[str, str]:
        """A checkpoint of release 0.1 has a group norm, and so no norm for the second convolution."""
        second = [name for name in weights if "feature_extractor.conv_layers.1." in name]
        has_group_norm = second and not any("layer_norm" in name for name in second)
        return {"feat_extract_norm": "group"} if has_group_norm else {}

    def prepare(self, config: Config) -> None:
        self._task(config).check()

    def _task(self, config: Config) -> Ctc | Contrastive:
        return _objective(config)(config, self._architecture)


def _objective(config: Config) -> Any:
    return OBJECTIVES[options.choice(config, "model.objective", OBJECTIVES, "ctc")]
