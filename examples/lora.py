"""A recipe that fine-tunes a pretrained language model with LoRA adapters.

pip install '.[lora]'  # in the clone
orchestrate check examples/lora.py data.path=my_text.txt
"""

from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 64


def build() -> nn.Module:
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    return get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))


def optimizer(params: list[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, lr=2e-4)


def batches(config: Any) -> Iterator[Tensor]:
    """Without data.path, the text of Python's own help."""
    text = Path(config.data.path).read_text() if config.data.path else "".join(topics.values())[:100_000]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text, verbose=False)["input_ids"])
    rows = tokens.unfold(0, LENGTH, LENGTH)
    while True:
        yield rows[torch.randint(len(rows), (config.train.get("batch_size", 4),))]


def loss(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss
