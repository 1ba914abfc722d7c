"""MusicGen's decoder, which Parler-TTS also builds on, conditioned on a frozen T5 encoder."""

from typing import Any, ClassVar, Self

import torch
from torch import nn
from transformers import (
    MusicgenDecoderConfig,
    MusicgenForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    T5Config,
    T5EncoderModel,
)


class TextToSpeechConfig(PreTrainedConfig):
    model_type = "orchestrate_tts"
    sub_configs: ClassVar[dict[str, Any]] = {"text_encoder": T5Config, "decoder": MusicgenDecoderConfig}

    def __init__(self, **fields: Any) -> None:
        for name, config_class in self.sub_configs.items():
            given = fields.pop(name, {})
            setattr(self, name, config_class(**given) if isinstance(given, dict) else given)
        super().__init__(**fields)

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> PreTrainedConfig:
        """transformers cannot choose between two nested configs by itself."""
        return self.text_encoder if encoder else self.decoder


class TextToSpeech(PreTrainedModel):
    config_class = TextToSpeechConfig
    _supports_sdpa = True

    def __init__(self, config: TextToSpeechConfig, text_encoder: nn.Module | None = None) -> None:
        super().__init__(config)
        self.text_encoder = text_encoder or T5EncoderModel(config.text_encoder)
        widths = config.text_encoder.d_model, config.decoder.hidden_size
        self.text_projection = nn.Linear(*widths) if widths[0] != widths[1] else nn.Identity()
        self.decoder = MusicgenForCausalLM(config.decoder)
        self.post_init()
        self.text_encoder.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # Without dropout, a text's states are the same whenever they are computed.
        self.text_encoder.eval()
        return self

    def forward(
        self,
        decoder_input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        input_ids: torch.Tensor | None = None,
        text_states: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        """Takes the text's ids, or their states. Logits are batch x codebook x time x code."""
        if text_states is None:
            text_states = self.text_encoder(
                input_ids=input_ids, attention_mask=attention_mask
            ).last_hidden_state
        states = self.text_projection(text_states)
        logits = self.decoder(
            input_ids=decoder_input_ids.flatten(0, 1),
            encoder_hidden_states=states * attention_mask[..., None].bool(),
            encoder_attention_mask=attention_mask,
            use_cache=False,
        ).logits
        return {"logits": logits.unflatten(0, decoder_input_ids.shape[:2])}
