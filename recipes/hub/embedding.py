"""An embedding model: each anchor picks its own positive among all those of the batch, on every rank."""

import zlib
from collections.abc import Iterable
from functools import partial
from random import Random
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import AutoModel, AutoModelForTextEncoding

from .. import options
from ..config import Config
from ..data import batching, sentences
from ..data.batching import Batch
from ..data.sentences import Match
from ..modeling import fields, lora, ranks
from ..modeling.notes import about_weights
from ..modeling.pretrained import Pretrained
from ..modeling.tokenizing import RANDOM_IDS, SentenceInputs
from ..modeling.tokens import Metrics
from .dense import save_with_modules, saved_layers
from .pooling import POOLINGS, pooling_of

BATCH_SIZE = 16
SCALE = 20  # that of sentence-transformers' MultipleNegativesRankingLoss
SAMPLE_MATCHES = 1000


class Matching:
    def __init__(self, config: Config) -> None:
        self.corpus = sentences.matches(config)
        self.pretrained = Pretrained(config.model.pretrained, config)
        self.model_config: Any = fields.adjusted(config, self.pretrained.config())
        has_encoder_class = type(self.model_config) in AutoModelForTextEncoding._model_mapping
        self.model_class = AutoModelForTextEncoding if has_encoder_class else AutoModel
        self.pooling = pooling_of(self.pretrained, self.model_config, config)
        self.scale = options.number(config, "model.similarity_scale", SCALE)
        self.inputs = SentenceInputs(config, self.pretrained, self.model_config, self._sample_texts)

    def collate(self, matches: list[Match], random: Random) -> Batch:
        """Each input is (rows, texts in a row, tokens), so that a row's texts stay together in any split."""
        inputs = self.inputs([text for match in matches for text in match.texts])
        batch = {name: tensor.unflatten(0, (len(matches), -1)) for name, tensor in inputs.items()}
        return batch | {"positive_ids": torch.tensor([zlib.crc32(m.texts[1].encode()) for m in matches])}

    def _sample_texts(self) -> list[str]:
        return [text for match in self.corpus.sample(SAMPLE_MATCHES) for text in match.texts]


def build(config: Config) -> nn.Module:
    task = Matching(config)
    model: Any = task.pretrained.model(task.model_class, task.model_config)
    if isinstance(getattr(model, "pooler", None), nn.Module):
        # BERT's pooler has no part in an embedding, and DDP would wait for its gradients.
        model.pooler.requires_grad_(False)
        model.new_modules = [name for name in model.new_modules if not name.startswith("pooler")]
    if layers := saved_layers(task.pretrained):
        model.after_pooling = layers
    model.pooling, model.similarity_scale = task.pooling, task.scale
    model.save_pretrained = partial(save_with_modules, model)
    model.register_forward_hook(_embeddings_and_scale, with_kwargs=True)
    return lora.adapted(config, model)


def batches(config: Config) -> Iterable[Batch]:
    task = Matching(config)
    return batching.training(config, task.corpus, task.collate, BATCH_SIZE)


def validation(config: Config) -> Iterable[Batch]:
    task = Matching(config)
    # Retrieval among fewer candidates is easier, so a short last batch would flatter the model.
    return batching.held_out(config, task.corpus, task.collate, BATCH_SIZE, keep_last=False)


def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    logits, matches = _similarities(model, batch)
    return functional.cross_entropy(logits, matches / matches.sum(-1, keepdim=True))


def evaluate(model: nn.Module, batch: Batch) -> Metrics:
    logits, matches = _similarities(model, batch)
    return {
        "retrieval_accuracy": (int(matches.gather(1, logits.argmax(-1, keepdim=True)).sum()), len(logits))
    }


def data_source(config: Config) -> str:
    task = Matching(config)
    return RANDOM_IDS if task.inputs.are_random else task.corpus.name


def prepare(config: Config) -> None:
    sentences.matches(config).check()
    saved_layers(Pretrained(config.model.pretrained, config))


def notes(config: Config) -> list[str]:
    task = Matching(config)
    lines = [f"Loss: in-batch contrastive, on {task.scale:g} times the cosine, with {task.pooling} pooling"]
    lines += about_weights(config, task.model_class, task.model_config, unused=("pooler",))
    return [*lines, *([f"Data: {RANDOM_IDS}"] if task.inputs.are_random else task.corpus.notes())]


def _embeddings_and_scale(model: Any, arguments: tuple, named: dict[str, Any], output: Any) -> Any:
    pooled = POOLINGS[model.pooling](output.last_hidden_state.float(), named["attention_mask"])
    if hasattr(model, "after_pooling"):
        pooled = model.after_pooling(pooled).float()
    return {"embeddings": functional.normalize(pooled, dim=-1), "scale": model.similarity_scale}


def _similarities(model: nn.Module, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's anchors against all positives and then all negatives, and which of those match.

    Equal positives all match, or each would be a false negative of the others.
    """
    ids = batch["positive_ids"]
    output = model(**{name: tensor.flatten(0, 1) for name, tensor in batch.items() if name != "positive_ids"})
    embeddings = output["embeddings"].float().unflatten(0, (len(ids), -1))
    candidates = ranks.gathered(embeddings[:, 1:]).transpose(0, 1).flatten(0, 1)
    logits = output["scale"] * (embeddings[:, 0] @ candidates.T).float()
    matches = (ids[:, None] == ranks.gathered(ids)).float()
    return logits, functional.pad(matches, (0, len(candidates) - matches.shape[1]))
