"""A convolutional front end and a streaming-capable encoder around transformers' mBART layers."""

from typing import Any

import torch
from torch import nn
from transformers import MBartConfig, PreTrainedConfig, PreTrainedModel
from transformers.models.mbart.modeling_mbart import MBartDecoder, MBartEncoderLayer

from ..modeling.positions import sinusoids

LAYER_FIELDS = {
    "vocab_size": 64,
    "d_model": 512,
    "encoder_layers": 12,
    "encoder_attention_heads": 8,
    "encoder_ffn_dim": 2048,
    "decoder_layers": 6,
    "decoder_attention_heads": 8,
    "decoder_ffn_dim": 2048,
    "activation_function": "relu",
    "max_position_embeddings": 1024,
    "dropout": 0.1,
    "attention_dropout": 0.0,
    "activation_dropout": 0.0,
}
OWN_FIELDS = {
    "num_mel_bins": 80,
    "conv_layers": 2,  # each halves the number of frames
    "conv_kernel_size": 5,
    "relative_positions": False,
    "max_relative_distance": 32,
    "left_context": None,  # in frames, or in chunks where chunk_size is set
    "right_context": None,
    "chunk_size": None,
    "scheduled_sampling": 0.0,
}


class SpeechTransformerConfig(PreTrainedConfig):
    model_type = "orchestrate_speech2text"

    def __init__(self, **fields: Any) -> None:
        super().__init__(**{**LAYER_FIELDS, **OWN_FIELDS, **fields})

    def for_layers(self) -> MBartConfig:
        fields = {field: getattr(self, field) for field in LAYER_FIELDS}
        fields |= {"pad_token_id": None, "use_cache": False, "attn_implementation": self._attn_implementation}
        return MBartConfig(**fields)


class Subsampler(nn.Module):
    def __init__(self, config: SpeechTransformerConfig) -> None:
        super().__init__()
        kernel, width = config.conv_kernel_size, config.d_model
        if kernel % 2 == 0 or config.conv_layers < 1:
            raise ValueError("conv_kernel_size must be odd, and conv_layers at least 1.")
        self.stages = nn.Sequential()
        for channels in [config.num_mel_bins] + [width] * (config.conv_layers - 1):
            convolution = nn.Conv1d(channels, width, kernel, stride=2, padding=kernel // 2, bias=False)
            self.stages.append(nn.Sequential(convolution, nn.BatchNorm1d(width), nn.ReLU()))

    def forward(self, features: torch.Tensor, present: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        states = features.transpose(1, 2)
        for stage in self.stages:
            states, present = stage(states * present[:, None]), present[:, ::2]
        return states.transpose(1, 2), present


class Encoder(nn.Module):
    def __init__(self, config: SpeechTransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.subsampler = Subsampler(config)
        if config.relative_positions:
            self.distance_bias = nn.Embedding(
                2 * config.max_relative_distance + 1, config.encoder_attention_heads
            )
        layer_config = config.for_layers()
        self.layers = nn.ModuleList(MBartEncoderLayer(layer_config) for _ in range(config.encoder_layers))
        self.layer_norm = nn.LayerNorm(config.d_model)

    def forward(self, features: torch.Tensor, present: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        states, present = self.subsampler(features, present)
        frames = torch.arange(states.shape[1], device=states.device)
        distances = frames - frames[:, None]
        if self.config.relative_positions:
            reach = self.config.max_relative_distance
            bias = self.distance_bias(distances.clamp(-reach, reach) + reach).permute(2, 0, 1)
        else:
            states = states + sinusoids(len(frames), states.shape[2], like=states)
            bias = states.new_zeros(1, *distances.shape)
        # A padding frame may have no real one in reach, and a softmax over nothing is NaN.
        visible = (self._in_reach(frames) & present[:, None, None, :]) | (distances == 0)
        bias = torch.where(visible, bias, -torch.inf)
        for layer in self.layers:
            states = layer(states, bias)
        return self.layer_norm(states), present

    def _in_reach(self, frames: torch.Tensor) -> torch.Tensor:
        config = self.config
        steps = frames // (config.chunk_size or 1)
        ahead = steps - steps[:, None]
        right = 0 if config.chunk_size and config.right_context is None else config.right_context
        in_reach = ahead <= (len(frames) if right is None else right)
        return in_reach if config.left_context is None else in_reach & (-ahead <= config.left_context)


class SpeechTransformer(PreTrainedModel):
    config_class = SpeechTransformerConfig
    main_input_name = "input_features"
    _supports_sdpa = True

    def __init__(self, config: SpeechTransformerConfig) -> None:
        super().__init__(config)
        self.encoder = Encoder(config)
        self.decoder = MBartDecoder(config.for_layers())
        self.lm_head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        self.post_init()

    def forward(
        self,
        input_features: torch.Tensor,
        attention_mask: torch.Tensor,
        decoder_input_ids: torch.Tensor,
        use_guess: torch.Tensor | None = None,
        transcribe: bool = False,
    ) -> dict[str, torch.Tensor]:
        """`use_guess` marks the inputs that scheduled sampling takes from the model's own first pass."""
        states, present = self.encoder(input_features, attention_mask.bool())

        def decode(input_ids: torch.Tensor) -> torch.Tensor:
            decoded = self.decoder(input_ids, encoder_hidden_states=states, encoder_attention_mask=present)
            return self.lm_head(decoded.last_hidden_state)

        start = decoder_input_ids[:, :1]
        if use_guess is not None and self.training:
            guesses = torch.cat([start, decode(decoder_input_ids).argmax(-1)[:, :-1]], dim=1)
            decoder_input_ids = torch.where(use_guess, guesses, decoder_input_ids)
        output = {"logits": decode(decoder_input_ids)}
        if transcribe:
            # Greedy, and never stopping early: sharded ranks must all call the decoder equally often.
            written = start
            for _ in range(decoder_input_ids.shape[1]):
                written = torch.cat([written, decode(written)[:, -1:].argmax(-1)], dim=1)
            output["transcripts"] = written[:, 1:]
        return output
