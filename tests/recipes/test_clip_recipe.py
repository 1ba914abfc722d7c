import math

import pytest
import torch
from transformers import CLIPModel


def test_the_loss_is_transformers_own(start):
    recipe, model, batch = start("clip", train__batch_size=4)
    assert len(batch["caption_ids"].unique()) == 4
    stock = CLIPModel(model.config)
    stock.load_state_dict(model.state_dict())
    direct = stock(input_ids=batch["input_ids"], pixel_values=batch["pixel_values"], return_loss=True).loss
    assert recipe.loss(model, batch).item() == pytest.approx(direct.item(), rel=1e-6)


def test_the_temperature_is_learnt_and_clamped(start):
    recipe, model, batch = start("clip")
    recipe.loss(model, batch).backward()
    assert model.logit_scale.grad != 0
    losses = []
    for scale in (100, 5000):
        model.logit_scale.data.fill_(math.log(scale))
        losses.append(recipe.loss(model, batch).item())
    assert losses[0] == pytest.approx(losses[1])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_no_token_sees_a_later_one(start, dtype, attention):
    text_model = start("clip", model__attention=attention)[1].to(dtype).text_model
    assert text_model.config._attn_implementation == attention
    first, second = text_model(torch.tensor([[5, 6, 7, 1], [5, 6, 9, 1]])).last_hidden_state
    assert torch.equal(first[:2], second[:2]) and not torch.equal(first[3], second[3])


def test_equal_captions_are_not_each_others_negatives(start):
    recipe, model, batch = start("clip", train__batch_size=4)
    batch["caption_ids"].zero_()
    assert recipe.evaluate(model, batch)["image_to_text_accuracy"] == (4, 4)
