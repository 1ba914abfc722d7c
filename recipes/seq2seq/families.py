"""Where BART and T5 differ: classes, sizes and the names of the same parts."""

from dataclasses import dataclass
from typing import Any

from transformers import BartConfig, BartForConditionalGeneration, T5Config, T5ForConditionalGeneration

from ..modeling.fields import Sizes


@dataclass(frozen=True)
class Family:
    config_class: Any
    model_class: Any
    sizes: Sizes
    layers: str  # the list of blocks in a stack
    depths: dict[str, str]  # each stack's field for its number of blocks
    source_readers: tuple[str, str]  # the linear layers of a decoder block that read the encoder


def _bart(width: int, layers: int, heads: int, inner: int, vocabulary: int, positions: int) -> dict[str, Any]:
    stack = {"layers": layers, "attention_heads": heads, "ffn_dim": inner}
    both = {f"{side}_{field}": value for side in ("encoder", "decoder") for field, value in stack.items()}
    return {"d_model": width, "vocab_size": vocabulary, "max_position_embeddings": positions, **both}


def _t5(width: int, layers: int, heads: int, inner: int, vocabulary: int) -> dict[str, Any]:
    return {
        "d_model": width,
        "num_layers": layers,
        "num_heads": heads,
        "d_kv": width // heads,
        "d_ff": inner,
        "vocab_size": vocabulary,
    }


BART = Family(
    BartConfig,
    BartForConditionalGeneration,
    {
        "tiny": _bart(64, 2, 2, 128, 1000, 256),
        "small": _bart(256, 4, 4, 1024, 8000, 1024),
        "base": _bart(768, 6, 12, 3072, 32000, 1024),
    },
    layers="layers",
    depths={"encoder": "encoder_layers", "decoder": "decoder_layers"},
    source_readers=("encoder_attn.k_proj", "encoder_attn.v_proj"),
)
T5 = Family(
    T5Config,
    T5ForConditionalGeneration,
    {
        "tiny": _t5(64, 2, 2, 128, 1000),
        "small": _t5(512, 6, 8, 2048, 8000),
        "base": _t5(768, 12, 12, 3072, 32000),
    },
    layers="block",
    depths={"encoder": "num_layers", "decoder": "num_decoder_layers"},
    source_readers=("layer.1.EncDecAttention.k", "layer.1.EncDecAttention.v"),
)
FAMILIES = {"bart": BART, "t5": T5}
# Pretrained models whose stacks are laid out like one of the two.
RELATIVES = {
    "bart": BART,
    "mbart": BART,
    "marian": BART,
    "pegasus": BART,
    "m2m_100": BART,
    "t5": T5,
    "mt5": T5,
}
