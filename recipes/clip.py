"""CLIP: match images with their captions, against the negatives of every rank."""

import math
import zlib
from collections.abc import Iterable
from functools import cached_property
from random import Random
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from transformers import CLIPConfig, CLIPModel
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from ..errors import InputError
from . import options
from .config import Config
from .data import batching, images, vocabulary
from .data.batching import Batch, padded
from .data.images import Picture
from .data.vocabulary import Vocabulary
from .modeling import fields, lora, ranks
from .modeling.notes import about_weights
from .modeling.notes import saved_dtype as saved_dtype
from .modeling.pretrained import Pretrained, tokenizer_for
from .modeling.tokens import Metrics

BATCH_SIZE = 32
SAMPLE_CAPTIONS = 1000


def _tower(width: int, layers: int, heads: int, inner: int, **others: int) -> dict[str, int]:
    shape = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    return {**shape, "intermediate_size": inner, **others}


SIZES: fields.Sizes = {
    "tiny": {
        "text_config": _tower(64, 2, 2, 128, vocab_size=1000, max_position_embeddings=32),
        "vision_config": _tower(64, 2, 2, 128, image_size=32, patch_size=8),
        "projection_dim": 64,
    },
    "small": {
        "text_config": _tower(256, 4, 4, 1024, vocab_size=8000),
        "vision_config": _tower(256, 6, 4, 1024, image_size=64, patch_size=8),
        "projection_dim": 256,
    },
    "base": {"text_config": {}, "vision_config": {}},
}


class Captioning:
    def __init__(self, config: Config) -> None:
        self.corpus = images.pictures(config)
        self.pretrained = Pretrained.named_in(config)
        stored = self.pretrained.config("clip") if self.pretrained else None
        self._tokenizer = tokenizer_for(config, self.pretrained)
        self.model_config: Any
        if stored:
            self.model_config = fields.adjusted(config, stored)
        else:
            preset = fields.size_preset(config, SIZES)
            preset["text_config"] = {**preset["text_config"], **self._token_fields()}
            self.model_config = fields.configured(config, CLIPConfig, preset)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if self._tokenizer:
            return vocabulary.adopted(self._tokenizer)
        captions = [picture.caption for picture in self.corpus.sample(SAMPLE_CAPTIONS)]
        return vocabulary.subwords(captions, self.model_config.text_config.vocab_size)

    def collate(self, pictures: list[Picture], random: Random) -> Batch:
        side = self.model_config.vision_config.image_size
        pixels = torch.from_numpy(np.stack([picture.square(side) for picture in pictures])) / 255
        pixels = (pixels - torch.tensor(OPENAI_CLIP_MEAN)) / torch.tensor(OPENAI_CLIP_STD)
        longest = self.model_config.text_config.max_position_embeddings
        captions = [self.vocabulary.sentence(picture.caption, longest) for picture in pictures]
        return {
            "pixel_values": pixels.permute(0, 3, 1, 2).contiguous(),
            # The text is read at its end token, which the causal mask keeps from seeing the padding.
            "input_ids": padded(captions, self.vocabulary.pad),
            "caption_ids": torch.tensor([zlib.crc32(picture.caption.encode()) for picture in pictures]),
        }

    def _token_fields(self) -> dict[str, int]:
        if not self._tokenizer:
            return vocabulary.TOKEN_FIELDS
        if not self.vocabulary.closing:
            raise InputError("model.tokenizer: CLIP needs a tokenizer that ends each text with a token.")
        marks = {"pad_token_id": self.vocabulary.pad, "bos_token_id": self.vocabulary.pad}
        return {**marks, "eos_token_id": self.vocabulary.closing[-1], "vocab_size": self.vocabulary.size}


def build(config: Config) -> nn.Module:
    task = Captioning(config)
    model = fields.instantiate(CLIPModel, task.model_config, task.pretrained)
    model.max_logit_scale = max(options.number(config, "model.max_logit_scale", 100), 1e-6)
    model.register_forward_hook(_embeddings_and_scale)
    return lora.adapted(config, model)


def batches(config: Config) -> Iterable[Batch]:
    task = Captioning(config)
    return batching.training(config, task.corpus, task.collate, BATCH_SIZE)


def validation(config: Config) -> Iterable[Batch]:
    task = Captioning(config)
    # Retrieval among fewer candidates is easier, so a short last batch would flatter the model.
    return batching.held_out(config, task.corpus, task.collate, BATCH_SIZE, keep_last=False)


def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    directions, matches = _similarities(model, batch)
    targets = matches / matches.sum(-1, keepdim=True)
    return torch.stack([functional.cross_entropy(logits, targets) for logits in directions]).mean()


def promises() -> dict[str, str]:
    """Its text tower is causal, which its loss does not show."""
    return {"future": "input_ids"}


def evaluate(model: nn.Module, batch: Batch) -> Metrics:
    directions, matches = _similarities(model, batch)
    hits = [int(matches.gather(1, logits.argmax(-1, keepdim=True)).sum()) for logits in directions]
    return {
        "image_to_text_accuracy": (hits[0], len(matches)),
        "text_to_image_accuracy": (hits[1], len(matches)),
    }


def data_source(config: Config) -> str:
    return images.pictures(config).name


def notes(config: Config) -> list[str]:
    task = Captioning(config)
    return [*about_weights(config, CLIPModel, task.model_config), *task.corpus.notes()]


def prepare(config: Config) -> None:
    images.pictures(config).check(lambda picture: picture.check())
    next(iter(batches(config)))


def _embeddings_and_scale(model: Any, arguments: tuple, output: Any) -> Any:
    """The temperature is a parameter, which a sharded model holds only while it is being called."""
    scale = model.logit_scale.float().clamp(max=math.log(model.max_logit_scale)).exp()
    return {"images": output.image_embeds, "texts": output.text_embeds, "scale": scale}


def _similarities(model: nn.Module, batch: Batch) -> tuple[list[torch.Tensor], torch.Tensor]:
    """This rank's images against all texts and its texts against all images, and which pairs match.

    Equal captions all match, or class folders would make every classmate a false negative.
    """
    output = model(input_ids=batch["input_ids"], pixel_values=batch["pixel_values"])
    both = torch.stack([output["images"], output["texts"]], dim=1).float()
    everyone = ranks.gathered(both)
    directions = [output["scale"] * (both[:, side] @ everyone[:, 1 - side].T).float() for side in (0, 1)]
    return directions, (batch["caption_ids"][:, None] == ranks.gathered(batch["caption_ids"])).float()
