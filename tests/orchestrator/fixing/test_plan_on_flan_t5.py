import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from orchestrator import apply_plan
from orchestrator.workers.emulation import emulate_cuda

# As `orchestrate fix` writes it for this model on English to Romanian.
PLAN = {
    "format": 1,
    "precision": "fp16-mixed",
    "fp32_modules": [f"encoder.block.{block}.layer.1.DenseReluDense.wo" for block in (2, 6, 7)],
}


def test_a_plan_makes_flan_t5_train_in_fp16_in_a_hand_written_loop():
    try:
        model = AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small", use_kernels=False).eval()
        tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")
    except OSError:
        pytest.skip("flan-t5-small cannot be downloaded")
    texts = ["translate English to German: The house is small.", "translate English to German: I like rain."]
    batch = tokenizer(
        texts, text_target=["Das Haus ist klein.", "Ich mag Regen."], padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        exact = model(**batch).loss.item()

    with emulate_cuda():  # stands for the GPU
        with torch.no_grad(), torch.autocast("cuda", torch.float16):
            assert not model(**batch).loss.isfinite()
        apply_plan(model, PLAN)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-3), torch.amp.GradScaler("cpu", 256.0)
        losses = []
        for _ in range(2):
            with torch.autocast("cuda", torch.float16):
                loss = model(**batch).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            losses.append(loss.item())
    assert losses[0] == pytest.approx(exact, rel=1e-2) and losses[1] < losses[0]
