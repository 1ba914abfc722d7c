"""Models that are named on the hub, from a cache of it that these tests fill."""

import json
from dataclasses import replace

import pytest
from huggingface_hub import constants

from orchestrator.config.identity import identified, with_digests
from orchestrator.config.loading import load_check
from orchestrator.definitions import Machine
from orchestrator.running.console import progress_on_stderr
from orchestrator.running.lineage import Lineages, say_changes_on_the_hub
from orchestrator.store import Store

OLD, NEW = "a1b2c3d4e5" * 4, "f6e5d4c3b2" * 4


@pytest.fixture
def push(tmp_path, monkeypatch):
    """`push(commit, width)` moves main of own/model to a commit that has a config and no weights."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    folder = tmp_path / "hub" / "models--own--model"

    def pushed(commit, width=16):
        config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "vocab_size": 100}
        config |= {"n_embd": width, "n_layer": 1, "n_head": 1, "n_positions": 32}
        for name, text in ((f"snapshots/{commit}/config.json", json.dumps(config)), ("refs/main", commit)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    return pushed


def sweep_of(recipe, *overrides):
    return identified(with_digests(load_check(recipe, ["precision=fp32", *overrides])), Machine())


@pytest.mark.parametrize(
    "words",
    [["hf:own/model"], ["seq2seq", "model.pretrained=own/model"], ["seq2seq", "model.tokenizer=own/model"]],
)
def test_a_model_or_tokenizer_that_changes_on_the_hub_makes_another_trial(push, words):
    push(OLD)
    before = sweep_of(*words).trials[0].id
    assert sweep_of(*words).trials[0].id == before
    push(NEW)
    assert sweep_of(*words).trials[0].id != before


def test_pinning_the_earlier_commit_as_the_message_says_keeps_the_trial(push, capsys):
    push(OLD)
    before = sweep_of("hf:own/model")
    push(NEW)
    with progress_on_stderr():
        say_changes_on_the_hub(before, sweep_of("hf:own/model"))
    override = capsys.readouterr().err.split()[-1].rstrip(".")
    assert sweep_of("hf:own/model", override).trials[0].id == before.trials[0].id


def test_checkpoints_from_before_ids_held_a_commit_are_found_and_those_of_another_commit_are_not(
    push, tmp_path
):
    def former_ids(sweep):
        (found,) = Lineages(sweep, Store(tmp_path / "out")).note(sweep.trials).values()
        return found

    push(OLD)
    sweep = sweep_of("hf:own/model", "train.checkpoint_every=2")
    digests = {key: digest for key, digest in sweep.digests.items() if digest != OLD}
    of_an_earlier_release = identified(replace(sweep, digests=digests), Machine())
    assert former_ids(of_an_earlier_release) == []
    assert former_ids(sweep) == [of_an_earlier_release.trials[0].id]
    push(NEW)
    assert sweep.trials[0].id not in former_ids(sweep_of("hf:own/model", "train.checkpoint_every=2"))


def test_a_plan_needs_only_the_config_of_the_revision_that_it_is_given(push, orchestrate, tmp_path):
    push(OLD, width=16)
    push(NEW, width=32)
    words = ["hf:own/model", f"model.revision={OLD}", "precision=fp32", "wrap=none", "--format", "json"]
    done = orchestrate("plan", *words, HF_HUB_CACHE=str(tmp_path / "hub"), HF_HUB_OFFLINE="1")
    plan = json.loads(done.stdout)
    embeddings, block, last_norm = (100 + 32) * 16, 12 * 16**2 + 13 * 16, 2 * 16
    assert plan["trials"][0]["metrics"]["parameter_bytes"] == 4 * (embeddings + block + last_norm)
    assert "unread" not in done.stdout
