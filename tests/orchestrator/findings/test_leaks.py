"""Models with one leak each, and healthy ones that look like them."""

import inspect
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

ROWS, LENGTH, WIDTH, WORDS = 6, 13, 16, 23


class Layer(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.norm, self.qkv = mix, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.conv, self.dropout = nn.Conv1d(WIDTH, WIDTH, 3), nn.Dropout(0.1)
        self.gru, self.stats = nn.GRU(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)

    def forward(self, x, *given):
        return x + self.dropout(self.mix(self, self.norm(x), *given))


class Model(nn.Module):
    def __init__(self, *mixes):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.ModuleList(map(Layer, mixes))
        nn.init.zeros_(self.head.weight)  # which hides every leak at first

    def forward(self, ids, *given):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, *given)
        return self.head(x)


def attend(layer, x, allowed):
    q, k, v = layer.qkv(x).chunk(3, -1)
    scores = q @ k.mT / 4
    return scores.masked_fill(~allowed, -torch.inf).softmax(-1) @ v  # attend


def triangle(x):
    return torch.ones(x.shape[1], x.shape[1]).tril().bool()


def causal(layer, x, *_):
    return attend(layer, x, triangle(x))


def both_ways(layer, x, *_):
    return F.scaled_dot_product_attention(*layer.qkv(x).chunk(3, -1))  # both_ways


def centred_conv(layer, x, *_):
    return layer.conv(F.pad(x.mT, (1, 1))).mT  # centred_conv


def causal_conv(layer, x, *_):
    return layer.conv(F.pad(x.mT, (2, 0))).mT  # causal_conv


def over_time(layer, x, *_):
    return x - x.mean(1, keepdim=True)  # over_time


def over_rows(layer, x, *_):
    return x - x.mean(0, keepdim=True)  # over_rows


def along_rows(layer, x, *_):
    return layer.gru(x)[0]  # along_rows


def scrambled(layer, x, *_):
    return x.transpose(0, 1).reshape(x.shape)  # scrambled


def batch_norm(layer, x, *_):
    return layer.stats(x.mT).mT


def routed(layer, x, *_):
    flat = x.flatten(0, 1)
    gates = layer.qkv(flat)[:, :2].softmax(-1)
    chosen = F.one_hot(gates.argmax(-1), 2)
    fits = (chosen.cumsum(0) * chosen).sum(-1) <= len(flat) // 4
    return (flat * gates[:, :1] * fits[:, None]).view(x.shape)


def masked(layer, x, mask):
    return attend(layer, x, mask[:, None, :])


def masked_conv(layer, x, mask):
    return centred_conv(layer, x * mask[..., None])


def zeroed_too_early(layer, x, mask):
    return centred_conv(layer, layer.norm(x * mask[..., None]))


def by_prefix(layer, x, prefixes):
    return attend(layer, x, triangle(x) | (torch.arange(x.shape[1]) < prefixes[:, None, None]))


def by_document(layer, x, positions):
    documents = (positions == 0).cumsum(1)
    return attend(layer, x, triangle(x) & (documents[:, :, None] == documents[:, None, :]))


def by_number(layer, x, documents):
    return attend(layer, x, triangle(x) & (documents[:, :, None] == documents[:, None, :]))


def by_blocks(layer, x, allowed):
    return attend(layer, x, allowed)


def circular(layer, x, *_):
    spectrum = torch.fft.rfft(x, dim=1) * torch.fft.rfft(layer.qkv.weight[:LENGTH], dim=0)
    return torch.fft.irfft(spectrum, LENGTH, dim=1)  # circular


def unpacked(layer, x, mask):
    steps = nn.utils.rnn.pack_padded_sequence(x, mask.sum(1), batch_first=True, enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(layer.gru(steps)[0], batch_first=True)[0]


def unpacked_mean(layer, x, mask):
    return unpacked(layer, x, mask).mean(1, keepdim=True)  # unpacked_mean


def anothers_mask(layer, x, mask):
    heads = layer.qkv(x)[..., :WIDTH].unflatten(-1, (2, -1)).transpose(1, 2).flatten(0, 1)
    mixed = F.scaled_dot_product_attention(heads, heads, heads, mask.repeat(2, 1)[:, None])  # anothers_mask
    return mixed.unflatten(0, (-1, 2)).transpose(1, 2).flatten(2)


def text():
    return torch.randint(1, WORDS, (ROWS, LENGTH + 2))


def scored(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())  # scored


def next_token(model, ahead=1):
    ids = text()
    return scored(model(ids[:, :-2]), ids[:, ahead:][:, :LENGTH])


def time_first(model):
    ids = text().T
    return scored(model(ids[:-1]), ids[1:])


def two_heads(model):
    ids = text()
    logits = model(ids[:, :-2])
    return scored(logits, ids[:, 1:-1]) + scored(logits.flip(-1), ids[:, 2:])


def by_hand(model):
    ids = text()
    return -model(ids[:, :-1]).log_softmax(-1).gather(-1, ids[:, 1:, None]).mean()


def selected(model):
    ids = text()
    chosen = torch.rand(ROWS, LENGTH + 1) < 0.7
    return F.cross_entropy(model(ids[:, :-1])[chosen], ids[:, 1:][chosen])


def one_hot(model):
    ids = text()
    return F.one_hot(ids[:, 1:], WORDS).mul(-model(ids[:, :-1]).log_softmax(-1)).sum(-1).mean()


def prefixed(model):
    ids, prefixes = text(), torch.randint(2, 9, (ROWS,))
    losses = F.cross_entropy(model(ids[:, :-1], prefixes).mT, ids[:, 1:], reduction="none")
    return (losses * (torch.arange(LENGTH + 1) >= prefixes[:, None] - 1)).mean()


def blanked(model, hides=True):
    ids = text()
    hidden = torch.rand(ids.shape) < 0.3
    return scored(model(ids.masked_fill(hidden & hides, 0)), ids.masked_fill(~hidden, -100))


def autoencoded(model):
    ids = text()
    return scored(model(ids), ids.clone())


def padded():
    mask = torch.arange(LENGTH) < torch.tensor([LENGTH, 4, 9, 7, 11, 5])[:, None]
    return text()[:, :LENGTH] * mask, mask


def tagged(model, ignores=True):
    ids, mask = padded()
    return scored(model(ids, mask), (ids % 5).masked_fill(~mask & ignores, -100))


def pooled(model, by_mask=True):
    ids, mask = padded()
    logits = model(ids, mask)
    pool = (logits * mask[..., None]).sum(1) / mask.sum(1, keepdim=True) if by_mask else logits.mean(1)
    return F.cross_entropy(pool, ids[:, 0])


def translated(model):
    """Its targets are as long as its padded source, and all real."""
    ids, mask = padded()
    context = (model(ids, mask) * mask[..., None]).sum(1, keepdim=True)
    targets = text()[:, :LENGTH].contiguous()
    return scored(context + 0 * model.head(model.embed(targets)), targets)


def classified(model):
    ids = text()
    return F.cross_entropy(model(ids).mean(1), ids[:, 0] % 3)


def packed(model):
    ids, positions = text(), torch.tensor([0, 1, 2, 3, 4, 0, 1, 2, 3, 0, 1, 2, 3]).repeat(ROWS, 1)
    return scored(model(ids[:, :-2], positions), ids[:, 1:-1])


def numbered(model):
    ids, documents = text(), (torch.arange(LENGTH) // 5).repeat(ROWS, 1)
    return scored(model(ids[:, :-2], documents), ids[:, 1:-1])


def in_two(model):
    ids, documents = text(), (torch.arange(LENGTH) >= torch.randint(3, 9, (ROWS, 1))).long()
    return scored(model(ids[:, :-2], documents), ids[:, 1:-1])


def in_blocks(model, sizes=(3, 6, 4)):
    ids, blocks = text(), torch.block_diag(*(torch.ones(size, size) for size in sizes))
    return scored(model(ids[:, :-2], blocks.tril().bool().repeat(ROWS, 1, 1)), ids[:, 1:-1])


def line_of(mark):
    lines = Path(inspect.getfile(line_of)).read_text().splitlines()
    return f"test_leaks.py:{next(n for n, line in enumerate(lines, 1) if line.endswith(f'# {mark}'))}"


def trained(audit, model, loss):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    return audit(
        model, lambda: [(optimizer.zero_grad(), loss(model).backward(), optimizer.step()) for _ in "abc"]
    )


LEAKS = {
    "late_layer": ((causal, causal, both_ways, causal), next_token, "future", "layers.2", "both_ways"),
    "convolution": ((causal_conv, centred_conv), next_token, "future", "layers.1.conv", "centred_conv"),
    "statistics": ((causal, over_time), by_hand, "future", "layers.1", "over_time"),
    "selected": ((causal, both_ways), selected, "future", "layers.1", "both_ways"),
    "unhidden": ((both_ways,), lambda m: blanked(m, hides=False), "future", "", "scored"),
    "no_key_mask": ((masked, both_ways), tagged, "padding", "layers.1", "both_ways"),
    "zeroed": ((masked_conv, zeroed_too_early), tagged, "padding", "layers.1.conv", "centred_conv"),
    "scored_pads": ((masked,), lambda m: tagged(m, ignores=False), "padding", "", "scored"),
    "documents": ((by_document, causal), packed, "packing", "layers.1", "attend"),
    "numbered": ((causal_conv,), numbered, "packing", "layers.0.conv", "causal_conv"),
    "in_two": ((by_number, causal_conv), in_two, "packing", "layers.1.conv", "causal_conv"),
    "in_blocks": ((by_blocks, causal_conv), in_blocks, "packing", "layers.1.conv", "causal_conv"),
    "circular": ((causal, circular), next_token, "future", "layers.1", "circular"),
    "unpacked": ((unpacked, unpacked_mean), tagged, "padding", "layers.1", "unpacked_mean"),
    "recurrent": ((causal, along_rows), next_token, "rows", "layers.1.gru", "along_rows"),
    "view": ((both_ways, scrambled), classified, "rows", "layers.1", "scrambled"),
    "anothers_mask": ((masked, anothers_mask), tagged, "rows", "layers.1", "anothers_mask"),
    "twice": ((causal,), lambda m: next_token(m, ahead=2), "objective", "", "scored"),
}


@pytest.mark.parametrize("case", LEAKS)
def test_a_leak_is_named_by_its_module_and_line(case, audit):
    mixes, loss, kind, module, mark = LEAKS[case]
    (found,) = trained(audit, Model(*mixes), loss).findings
    assert (found.kind, found.severity, found.module, found.source) == (kind, "fault", module, line_of(mark))


def test_a_mean_over_the_padding_is_found(audit):
    assert trained(audit, Model(masked), lambda model: pooled(model, by_mask=False)).faults == ["padding"]


@pytest.mark.parametrize(("padding", "faults"), [((1, 1), ["future"]), ((2, 0), [])])
def test_a_forecast_with_its_channels_first_must_not_see_ahead(padding, faults, audit):
    def loss(model):
        series = torch.randn(ROWS, 3, LENGTH).cumsum(-1)
        return F.mse_loss(model(series[..., :-1]), series[..., 1:])

    trial = trained(audit, nn.Sequential(nn.ZeroPad1d(padding), nn.Conv1d(3, 3, 3)), loss)
    assert (trial.faults, trial.states["future"]) == (faults, "failed" if faults else "passed")


class Recurrent(nn.Module):
    def __init__(self, inputs, outputs, both_ways):
        super().__init__()
        self.embed = nn.Embedding(WORDS, inputs)
        self.gru = nn.GRU(inputs, WIDTH, batch_first=True, bidirectional=both_ways)
        self.head = nn.Linear(WIDTH * (1 + both_ways), outputs)

    def forward(self, x, label=None):
        x = self.gru(x if x.is_floating_point() else self.embed(x))[0]
        return self.head(x) if label is None else self.head(x[:, -1]) + self.embed(label)[:, :1]


def series():
    return torch.randn(ROWS, LENGTH, 4)


FORMS = {
    "one_hot": (WORDS, WORDS, text, lambda m, x: scored(m(F.one_hot(x[:, :-1], WORDS).float()), x[:, 1:])),
    "no_batch": (WIDTH, WORDS, text, lambda m, x: F.cross_entropy(m(x[0, :-1]), x[0, 1:])),
    "one_column": (4, 1, series, lambda m, x: F.mse_loss(m(x[:, :-1])[..., 0], x[:, 1:, 2])),
    "by_hand": (4, 4, series, lambda m, x: (m(x[:, :-1]) - x[:, 1:]).abs().mean()),
}


@pytest.mark.parametrize("both_ways", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_targets_are_found_in_inputs_of_other_forms(form, both_ways, audit):
    inputs, outputs, data, loss = FORMS[form]
    trial = trained(audit, Recurrent(inputs, outputs, both_ways), lambda model: loss(model, data()))
    assert [(each.kind, each.module) for each in trial.findings] == [("future", "gru")] * both_ways
    assert trial.states["future"] == ("failed" if both_ways else "passed")


def test_labels_that_could_be_lengths_are_not_taken_for_them(audit):
    def loss(model):
        return F.mse_loss(model(series(), torch.tensor([LENGTH, 4, 9, 7, 11, 5])), torch.randn(ROWS, 1))

    assert not trained(audit, Recurrent(4, 1, False), loss).findings


def test_changed_inputs_stay_within_their_range(audit):
    def loss(model):
        shades = torch.rand(ROWS, WIDTH)
        return F.binary_cross_entropy(model(shades).sigmoid(), shades)

    assert trained(audit, nn.Linear(WIDTH, WIDTH), loss).states["rows"] == "passed"


def test_a_loss_that_hides_its_targets_skips_the_check_and_says_so(audit):
    assert "promises()" in trained(audit, Model(both_ways), one_hot).states["future"]


HEALTHY = {
    "causal": ((causal, causal_conv, batch_norm), next_token, "future"),
    "time_first": ((along_rows,), time_first, "rows"),
    "two_heads": ((causal,), two_heads, "objective"),
    "prefix": ((by_prefix,), prefixed, "future"),
    "encoder": ((both_ways,), blanked, "rows"),
    "masked": ((masked, masked_conv, batch_norm), tagged, "padding"),
    "translated": ((masked,), translated, "padding"),
    "pooled": ((masked,), pooled, "padding"),
    "documents": ((by_document, by_document), packed, "packing"),
    "in_blocks": ((by_blocks,), in_blocks, "packing"),
    "local_blocks": ((by_blocks, causal_conv), lambda model: in_blocks(model, (5, 5, 3)), "future"),
    "unpacked": ((unpacked,), tagged, "padding"),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_look_alike_passes(case, audit):
    mixes, loss, check = HEALTHY[case]
    trial = trained(audit, Model(*mixes), loss)
    assert (trial.findings, trial.states[check], set(trial.states.values())) == ([], "passed", {"passed"})


@pytest.mark.parametrize(
    ("mixes", "loss"),
    [((causal, routed), next_token), ((over_rows,), classified), ((both_ways,), autoencoded)],
)
def test_what_a_design_mixes_on_purpose_is_a_note_with_its_size(mixes, loss, audit):
    trial = trained(audit, Model(*mixes), loss)
    assert trial.findings and not trial.faults and "%" in trial.findings[0].message


def test_the_picture_of_a_leak_is_the_masks(audit):
    def one_too_far(layer, x):
        return attend(layer, x, torch.ones(LENGTH, LENGTH).tril(1).bool())

    reach = trained(audit, Model(one_too_far), next_token).findings[0].reach
    size = len(reach.places)
    assert reach.cells == [("o" * (row + 1) + "x").ljust(size, ".")[:size] for row in range(size)]


def column(model):
    x = torch.randn(8, 5)
    return model(x), x.sum(1)


def sampled(model):
    chances = column(model)[0].view(4, 2).softmax(-1)
    return -torch.distributions.Categorical(logits=chances).log_prob(torch.arange(4) % 2).mean()


def spread(outputs, targets):
    return (outputs - targets).square().mean()


OBJECTIVES = {
    "mse": (lambda m: F.mse_loss(*column(m)), True),
    "by_hand": (lambda m: spread(*column(m)), True),
    "sigmoid": (lambda m: F.binary_cross_entropy_with_logits(column(m)[0].sigmoid(), torch.ones(8, 1)), True),
    "not_logarithms": (lambda m: F.nll_loss(column(m)[0].view(4, 2).softmax(1), torch.arange(4) % 2), True),
    "sampled": (sampled, True),
    "squeezed": (lambda m: spread(column(m)[0].squeeze(1), torch.randn(8)), False),
    "nearest": (lambda m: (column(m)[0] - torch.randn(1, 8)).abs().amin(1).mean(), False),
    "logarithms": (
        lambda m: F.cross_entropy(column(m)[0].view(4, 2).log_softmax(1), torch.arange(4) % 2),
        False,
    ),
}


@pytest.mark.parametrize("case", OBJECTIVES)
def test_a_loss_must_be_given_what_it_takes(case, audit):
    loss, is_wrong = OBJECTIVES[case]
    assert trained(audit, nn.Linear(5, 1), loss).faults == ["objective"] * is_wrong
