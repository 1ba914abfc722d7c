"""Leaks in trials: of our own recipes, by what a recipe promises, and of one set-up alone."""

import pytest

from orchestrator.workers.jobs.dispatch import run_job
from orchestrator.workers.schema.messages import Job, TrainRequest
from orchestrator.workers.schema.spec import Spec, Train

RECIPE = """
    import torch
    from torch import nn
    from torch.nn import functional as F

    class Attention(nn.Module):
        def __init__(self, flaw):
            super().__init__()
            self.flaw, self.qkv = flaw, nn.Linear(8, 24)
        def forward(self, x):
            q, k, v = self.qkv(x).chunk(3, -1)
            places = torch.arange(x.shape[1])
            if self.flaw == "rounded":  # bf16 cannot tell 1,000 from 1,001
                places = (places + 1000).to(v.dtype)
            allowed = places <= places[:, None] + (self.flaw == "always")
            return F.scaled_dot_product_attention(q, k, v, allowed)

    def build(config):
        return nn.Sequential(nn.Embedding(20, 8), Attention(config.model.get("flaw")), nn.Linear(8, 20))
    def batches():
        while True:
            yield {"ids": (torch.randint(20, (4, 1)) + torch.randint(1, 3, (4, 13)).cumsum(1)) % 20}
    def loss(model, batch):
        return F.cross_entropy(model(batch["ids"][:, :-1]).float().mT, batch["ids"][:, 1:])
    """
UNREADABLE = """
    def loss(model, batch):
        return -(model(batch["ids"]).log_softmax(-1)[:, :-1] * F.one_hot(batch["ids"][:, 1:], 20)).mean()
    """


def trial(recipe, folder=None, steps=2, **model):
    train = Train(steps=steps, checkpoint_every=2 if folder else None)
    return run_job(
        Job(Spec(str(recipe), model=model, train=train), request=TrainRequest(folder and str(folder)))
    )


@pytest.mark.parametrize(
    ("recipe", "checks"),
    [
        ("seq2seq", "future padding rows"),
        ("wav2vec2", "padding rows"),
        ("clip", "future rows"),
        ("xlnet", "future rows"),
        ("speech2text", "future padding rows"),
        ("speaker", "padding rows"),
        ("tts", "future rows"),
    ],
)
def test_our_recipes_are_clean(recipe, checks):
    measured = trial(recipe)
    assert measured.findings == []
    assert {measured.check(name).state for name in [*checks.split(), "objective"]} == {"passed"}


def test_the_conformer_says_why_it_is_not():
    (found,) = trial("conformer").findings
    assert (found.kind, found.severity, found.module.rpartition(".")[2]) == (
        "padding",
        "note",
        "depthwise_conv",
    )
    assert "no setting" in found.message


def test_a_checkpoint_with_the_earlier_group_norm_goes_on_and_shows_its_leak(tmp_path):
    (found,) = trial("wav2vec2", tmp_path, steps=3, feat_extract_norm="group").findings
    assert (found.kind, found.severity, found.op) == ("padding", "fault", "group_norm")
    assert trial("wav2vec2", tmp_path, steps=4).resumed_at == 2


@pytest.mark.parametrize(
    ("promised", "state"),
    [({"future": "ids"}, "failed"), ({"future": "tokens"}, "skipped"), ({"future": False}, None)],
)
def test_a_recipe_can_say_what_it_promises(promised, state, orchestrate):
    orchestrate.write("model.py", f"{RECIPE}{UNREADABLE}def promises(): return {promised}\n")
    checks = {each.name: each.state for each in trial(orchestrate.folder / "model.py", flaw="always").checks}
    assert checks.get("future") == state


def test_a_leak_of_one_set_up_is_its_fault_on_every_seed_and_fix_cures_it(orchestrate):
    orchestrate.write("model.py", RECIPE)
    words = ["precision=bf16-mixed", "seed=0,1", "train.steps=3", "model.flaw=rounded", "--out", "out"]
    orchestrate("check", "model.py", *words, expect=3)
    trials = orchestrate.report("out")["trials"]
    assert [each["findings"] for each in trials] == [[]] * 4
    faults = [each["fault"] and (each["fault"]["kind"], each["fault"]["module"]) for each in trials]
    assert faults == [("future", "1")] * 2 + [None] * 2
    orchestrate("fix", "out", trials[0]["id"], "--address", "none")
    fix = orchestrate.report("out")["trials"][0]["fix"]
    assert (fix["fp32_modules"], fix["verified"]) == (["1"], True)


def test_a_finding_is_shown_once_and_first_and_fails_check_unless_accepted(orchestrate):
    orchestrate.write("model.py", RECIPE)
    words = [
        "check",
        "model.py",
        "precision=fp32,bf16-mixed",
        "train.steps=3",
        "model.flaw=always",
        "--out",
        "out",
    ]
    shown = orchestrate(*words, expect=3).stdout
    assert shown.startswith("Findings") and shown.count("future in 1") == 1
    report = orchestrate.report("out")
    assert [(each["verdict"], len(each["findings"])) for each in report["trials"]] == [("stable", 1)] * 2
    assert report["recommended"] and "note, future" in orchestrate(*words, "accept=[future]").stdout
