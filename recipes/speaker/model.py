"""An encoder after ECAPA-TDNN (Desplanques et al. 2020), which transformers has no class of its own for."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel

from .pooling import AttentiveStatisticsPooling, frame_mask

FIELDS = {
    "num_mel_bins": 80,
    "num_speakers": 2,
    "channels": 512,
    "dilations": [2, 3, 4],  # one block for each
    "res2net_scale": 8,
    "bottleneck": 128,
    "embedding_size": 192,
    "global_context": True,
    "use_lengths": True,
    "margin": 0.2,
    "logit_scale": 15.0,
    "dropout": 0.0,
}


class EcapaConfig(PreTrainedConfig):
    model_type = "orchestrate_ecapa"

    def __init__(self, **fields: Any) -> None:
        super().__init__(**{**FIELDS, **fields})


def _time_delay(inputs: int, outputs: int, kernel: int = 1, dilation: int = 1) -> nn.Sequential:
    convolution = nn.Conv1d(inputs, outputs, kernel, dilation=dilation, padding=dilation * (kernel // 2))
    return nn.Sequential(convolution, nn.ReLU(), nn.BatchNorm1d(outputs))


class SeRes2Block(nn.Module):
    def __init__(self, config: EcapaConfig, dilation: int) -> None:
        super().__init__()
        channels, scale = config.channels, config.res2net_scale
        if scale < 2 or channels % scale:
            raise ValueError(f"res2net_scale={scale} must be at least 2 and divide channels={channels}.")
        self.enter = _time_delay(channels, channels)
        self.scales = nn.ModuleList(
            _time_delay(channels // scale, channels // scale, 3, dilation) for _ in range(scale - 1)
        )
        self.leave = _time_delay(channels, channels)
        self.excite = nn.Sequential(
            nn.Linear(channels, config.bottleneck),
            nn.ReLU(),
            nn.Linear(config.bottleneck, channels),
            nn.Sigmoid(),
        )

    def forward(self, states: torch.Tensor, present: torch.Tensor) -> torch.Tensor:
        first, *slices = self.enter(states).chunk(len(self.scales) + 1, dim=1)
        outputs = [first]
        for index, (layer, piece) in enumerate(zip(self.scales, slices, strict=True)):
            outputs.append(layer((piece + outputs[-1] if index else piece) * present))
        mixed = self.leave(torch.cat(outputs, dim=1))
        mean = (mixed * present).sum(-1, dtype=torch.float32) / present.sum(-1)
        return states + mixed * self.excite(mean.to(mixed.dtype))[..., None]


class CosineClassifier(nn.Linear):
    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        return functional.linear(_unit(embeddings), _unit(self.weight))


def _unit(vectors: torch.Tensor) -> torch.Tensor:
    return functional.normalize(vectors.float(), dim=-1).to(vectors.dtype)


class Ecapa(PreTrainedModel):
    config_class = EcapaConfig
    main_input_name = "input_features"
    # It has no dot-product attention, so either value of model.attention gives the same model.
    _supports_sdpa = True

    def __init__(self, config: EcapaConfig) -> None:
        super().__init__(config)
        joined = config.channels * len(config.dilations)
        self.stem = _time_delay(config.num_mel_bins, config.channels, 5)
        self.blocks = nn.ModuleList(SeRes2Block(config, dilation) for dilation in config.dilations)
        self.aggregate = _time_delay(joined, joined)
        self.pooling = AttentiveStatisticsPooling(joined, config.bottleneck, config.global_context)
        # ECAPA has a BatchNorm here, which fails on a rank or micro-batch of one utterance.
        self.norm = nn.LayerNorm(2 * joined)
        self.dropout = nn.Dropout(config.dropout)
        self.embed = nn.Linear(2 * joined, config.embedding_size)
        self.classifier = CosineClassifier(config.embedding_size, config.num_speakers, bias=False)
        self.post_init()

    def forward(
        self,
        input_features: torch.Tensor,
        frames: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        """With `labels`, the true speaker's logit is lowered by the margin."""
        states = self.stem(input_features.transpose(1, 2))
        lengths = frames / states.shape[-1] if frames is not None and self.config.use_lengths else None
        present, outputs = frame_mask(states, lengths), []
        for block in self.blocks:
            states = block(states, present)
            outputs.append(states)
        pooled = self.pooling(self.aggregate(torch.cat(outputs, dim=1)), lengths)
        embeddings = self.embed(self.dropout(self.norm(pooled)))
        cosines = self.classifier(embeddings).float()
        if labels is not None:
            is_true = torch.arange(cosines.shape[1], device=labels.device) == labels[:, None]
            cosines = cosines - self.config.margin * is_true
        return {"logits": self.config.logit_scale * cosines, "embeddings": embeddings}
