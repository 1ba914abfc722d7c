import copy

import pytest
import torch
from transformers import Wav2Vec2ForPreTraining

from orchestrator.recipes.modeling.error_rates import edit_distance, error_rates
from orchestrator.recipes.speaker.pooling import AttentiveStatisticsPooling

STATES = [[[1, 3, 1, 3], [2, 4, 2, 4]], [[1, 3, 5, 7], [2, 4, 6, 8]]]
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@pytest.mark.parametrize("name", ["wav2vec2", "conformer"])
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_the_ctc_loss_is_transformers_own(start, name, reduction):
    recipe, model, batch = start(name, model__dropout=0, model__ctc_loss_reduction=reduction)
    labels = batch["labels"].masked_fill(batch["labels"] == 0, -100)
    direct = model(batch["input_values"], attention_mask=batch["attention_mask"], labels=labels).loss
    assert recipe.loss(model, batch).item() == pytest.approx(direct.item(), rel=1e-5)


def test_the_pretraining_loss_and_its_gradients_are_transformers_own(start):
    recipe, model, batch = start("wav2vec2", model__objective="pretrain")
    stock = Wav2Vec2ForPreTraining(model.config)
    stock.load_state_dict(model.state_dict())
    rows, frames = batch["masked"].shape
    torch.manual_seed(1)
    direct = stock(
        batch["input_values"],
        attention_mask=batch["attention_mask"],
        mask_time_indices=batch["masked"],
        sampled_negative_indices=batch["negatives"] + frames * torch.arange(rows)[:, None, None],
    ).loss / recipe.weight(batch)
    torch.manual_seed(1)
    ours = recipe.loss(model, batch)
    (direct + ours).backward()
    assert ours.item() == pytest.approx(direct.item(), rel=1e-5)
    for name in ("quantizer.weight_proj.weight", "quantizer.codevectors", "project_hid.weight"):
        torch.testing.assert_close(model.get_parameter(name).grad, stock.get_parameter(name).grad)


def test_negatives_are_other_masked_frames_of_the_same_utterance(start):
    batch = start("wav2vec2", model__objective="pretrain")[2]
    for masked, negatives in zip(batch["masked"], batch["negatives"], strict=True):
        assert masked[negatives[masked]].all()
        assert (negatives[masked] != masked.nonzero()).all()


def test_absolute_positions_change_the_conformers_output(start):
    losses = [
        recipe.loss(model, batch).item()
        for kind in ("absolute", None)
        for recipe, model, batch in [
            start("conformer", model__position_embeddings_type=kind, model__dropout=0)
        ]
    ]
    assert losses[0] != pytest.approx(losses[1], rel=1e-4)


def test_error_rates_count_edits_of_characters_and_of_words():
    assert edit_distance("kitten", "sitting") == 3
    rates = error_rates([(list(b"the cat sat"), list(b"the hat"))], space=ord(" "))
    assert rates == {"character_error_rate": (5, 11), "word_error_rate": (2, 3)}


@pytest.mark.parametrize(
    ("settings", "seen"),
    [
        ({}, range(12)),
        ({"model__left_context": 2, "model__right_context": 1}, range(3, 7)),
        ({"model__chunk_size": 4}, range(8)),
        ({"model__chunk_size": 4, "model__left_context": 0, "model__relative_positions": True}, range(4, 8)),
    ],
)
def test_an_encoder_frame_sees_only_its_context(start, settings, seen):
    encoder = (
        start("speech2text", model__encoder_layers=1, model__conv_kernel_size=1, **settings)[1].eval().encoder
    )
    features = torch.randn(1, 48, 40, requires_grad=True)
    encoder(features, torch.ones(1, 48, dtype=torch.bool))[0][0, 5, 0].backward()
    assert (features.grad[0].any(dim=1).nonzero()[:, 0] // 4).tolist() == list(seen)


def test_scheduled_sampling_feeds_the_decoder_its_own_guesses_in_training_only(start):
    recipe, model, batch = start("speech2text", model__scheduled_sampling=1.0, model__dropout=0)
    inputs, logits = [], []
    model.decoder.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    model.lm_head.register_forward_hook(lambda *call: logits.append(call[2]))
    recipe.loss(model, batch)
    assert torch.equal(inputs[1][:, 1:], logits[0].argmax(-1)[:, :-1])
    recipe.loss(model.eval(), batch)
    assert len(inputs) == 3 and torch.equal(inputs[2], batch["decoder_input_ids"])


@every_dtype
@pytest.mark.parametrize("global_context", [True, False])
@pytest.mark.parametrize(
    ("lengths", "second_row"), [([1.0, 0.5], [2, 3, 1, 1]), (None, [4, 5, 2.23607, 2.23607])]
)
def test_uniform_attention_pools_to_mean_and_deviation(dtype, global_context, lengths, second_row):
    pooling = AttentiveStatisticsPooling(2, 4, global_context).to(dtype)
    torch.nn.init.zeros_(pooling.attention[-1].weight)
    pooled = pooling(torch.tensor(STATES, dtype=dtype), lengths and torch.tensor(lengths))
    torch.testing.assert_close(pooled, torch.tensor([[2, 3, 1, 1], second_row], dtype=dtype))


@every_dtype
def test_pooling_has_finite_gradients_for_constant_and_for_large_channels(dtype):
    states = torch.tensor([[[0, 0, 0, 0], [500, -500, 500, -500]]], dtype=dtype, requires_grad=True)
    pooled = AttentiveStatisticsPooling(2, 4).to(dtype)(states)
    pooled.sum().backward()
    assert pooled.isfinite().all() and states.grad.isfinite().all()


def test_the_text_encoder_is_frozen_and_projected_only_where_widths_differ(start):
    model = start("tts")[1]
    assert not model.text_encoder.training and not any(
        p.requires_grad for p in model.text_encoder.parameters()
    )
    assert model.text_projection.weight.shape == (64, 48)
    assert not list(start("tts", model__text_encoder__d_model=64)[1].text_projection.parameters())


def test_the_decoder_gets_zeros_for_padded_text(start):
    recipe, model, batch = start("tts")
    batch["attention_mask"][0, 1:] = 0
    given = {}
    model.decoder.register_forward_pre_hook(lambda _, __, named: given.update(named), with_kwargs=True)
    recipe.loss(model, batch)
    assert torch.equal(given["encoder_hidden_states"].any(dim=-1), batch["attention_mask"].bool())


def test_reused_text_states_give_the_same_loss_without_the_encoder(start):
    recipe, model, batch = start("tts", model__dropout=0)
    reusing, _, with_states = start("tts", model__dropout=0, data__reuse_text_states=True)
    headless = copy.deepcopy(model)
    del headless.text_encoder
    assert reusing.loss(headless, with_states).item() == pytest.approx(
        recipe.loss(model, batch).item(), rel=1e-6
    )


def test_each_codebook_runs_one_frame_behind_the_one_before(start):
    batch = start("tts", model__num_codebooks=3)[2]
    assert (batch["labels"][0] != -100).int().argmax(dim=1).tolist() == [0, 1, 2]
    assert torch.equal(batch["decoder_input_ids"][:, 0, 1:6], batch["labels"][:, 0, :5])
