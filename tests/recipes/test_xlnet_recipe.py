import torch
from transformers import XLNetLMHeadModel


def logits_of(model, batch):
    return model(**{name: batch[name] for name in ("input_ids", "perm_mask", "target_mapping")})["logits"]


def test_a_target_sees_earlier_targets_but_not_itself_or_later_ones(start):
    _, model, batch = start("xlnet", model__dropout=0)
    assert type(model) is XLNetLMHeadModel
    before = logits_of(model, batch)[0]
    place = batch["target_mapping"][0, 3].argmax()
    assert batch["labels"][0, 3] == batch["input_ids"][0, place]
    batch["input_ids"][0, place] += 1
    changed = (logits_of(model, batch)[0] != before).any(dim=1)
    assert changed.tolist() == [False] * 4 + [True] * 4


def test_a_segment_remembers_the_one_before_but_sends_it_no_gradient(start):
    _, model, batch = start("xlnet", model__dropout=0, model__mem_len=32)
    embedded = []
    model.transformer.word_embedding.register_forward_hook(lambda *call: embedded.append(call[2]))
    before = logits_of(model, batch)
    first, second = torch.autograd.grad(before[:, 1].sum(), embedded)
    assert not first.any() and second.any()
    batch["input_ids"][0, 0] = 7
    changed = (logits_of(model, batch)[:, 1] != before[:, 1]).flatten(1).any(dim=1)
    assert changed.nonzero().tolist() == [[0]]
