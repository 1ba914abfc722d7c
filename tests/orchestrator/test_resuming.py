"""What a resumed folder keeps, measures again, and continues from."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from orchestrator.config import identity
from orchestrator.config.loading import load_check
from orchestrator.config.sources import sources_of
from orchestrator.definitions import Machine
from orchestrator.running import lineage
from orchestrator.running.lineage import Lineages, note_unlisted
from orchestrator.store import Store


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text("import transformers\n")
    Path("rows.txt").write_text("one\n")
    Path("out").mkdir()
    Path("out/sweep.json").touch()
    os.utime("model.py", (1000, 1000))
    os.utime("out/sweep.json", (2000, 2000))
    return Store(tmp_path / "out")


def named_beside(monkeypatch, libraries, recipe, *overrides):
    """The sweep of one trial, as it is named beside these versions of torch and transformers."""
    monkeypatch.setattr(identity, "installed_version", lambda package: libraries)
    monkeypatch.setattr(lineage, "installed_version", lambda package: libraries)
    sources_of.cache_clear()
    words = ["precision=fp32", "data.path=rows.txt", "train.checkpoint_every=2", *overrides]
    return identity.identified(
        identity.with_digests(load_check(recipe, words)), Machine("cpu", "", libraries)
    )


def former_ids(sweep, store):
    return Lineages(sweep, store).note(sweep.trials)[sweep.trials[0].id]


@pytest.mark.parametrize("recipe", ["model.py", "seq2seq"])
@pytest.mark.parametrize("first_release", [False, True])
def test_upgrades_keep_a_trials_checkpoints(project, monkeypatch, recipe, first_release):
    first, second, third = (named_beside(monkeypatch, v, recipe) for v in ("5.18.1", "5.30.0", "6.0.0"))
    if first_release:
        note_unlisted(replace(first, sources={}), second, project)
    else:
        assert former_ids(first, project) == []
    assert former_ids(second, project) == [first.trials[0].id]
    assert set(former_ids(third, project)) == {first.trials[0].id, second.trials[0].id}


@pytest.mark.parametrize("edit", ["model.py", "rows.txt", "train.lr=0.5"])
def test_the_users_own_edits_start_afresh(project, monkeypatch, edit):
    before = named_beside(monkeypatch, "5.18.1", "model.py")
    former_ids(before, project)
    if "=" not in edit:
        Path(edit).write_text("import transformers  # edited\n")
    after = named_beside(monkeypatch, "5.30.0", "model.py", *([edit] if "=" in edit else []))
    note_unlisted(replace(before, sources={}), after, project)
    assert former_ids(after, project) == []


@pytest.mark.parametrize(
    ("version", "text", "said"),
    [
        ("5.18.1", "import transformers\n", ""),
        ("5.30.0", None, "continues from them"),
        ("5.18.1", "import transformers  # edited\n", "starts afresh"),
    ],
)
def test_a_guess_about_the_first_releases_checkpoints_is_stated(
    project, monkeypatch, capsys, version, text, said
):
    before = named_beside(monkeypatch, "5.18.1", "model.py")
    if text:
        Path("model.py").write_text(text)
    after = named_beside(monkeypatch, version, "model.py")
    monkeypatch.setattr(lineage, "say", print)
    note_unlisted(replace(before, sources={}), after, project)
    printed = capsys.readouterr().out
    assert said in printed and bool(said) == bool(printed)
    assert (before.trials[0].id in [after.trials[0].id, *former_ids(after, project)]) == (
        "afresh" not in said
    )


def test_the_measuring_version_changes_with_the_workers_code(tmp_path, monkeypatch):
    def version():
        monkeypatch.setattr(identity, "_code_digest", identity._code_digest.__wrapped__)
        monkeypatch.setattr(identity, "_PACKAGE", tmp_path)
        found = identity.measuring_version.__wrapped__()
        monkeypatch.undo()
        return found

    for package in ("workers", "recipes"):
        shutil.copytree(
            identity._PACKAGE / package, tmp_path / package, ignore=shutil.ignore_patterns("*.pyc")
        )
    before = version()
    (tmp_path / "workers/schema/thresholds.py").write_text("")
    assert identity.measuring_version() == before != version()


@pytest.mark.slow
def test_stale_results_and_fixes_are_measured_again_and_kept_until_then(orchestrate):
    changes = """
        import os

        def loss(model, batch):
            assert not os.path.exists("outage")
            return nn.functional.mse_loss(model(batch[0]), batch[1])
        """
    orchestrate.recipe(changes=changes)
    out = orchestrate.folder / "out"
    check = ("check", "model.py", "precision=fp16-true", "train.steps=6", "train.eps=1e-12", "--out", "out")
    orchestrate(*check, expect=3)
    orchestrate("fix", "out")
    now = identity.measuring_version()
    files = [*out.glob("trials/*"), *out.glob("noise/*"), *out.glob("fixes/*")]
    fresh = orchestrate.report("out")["trials"]
    for file in files:
        assert now in file.read_text()
        file.write_text(file.read_text().replace(now, "0.0.1"))
    stale = {file: file.read_text() for file in files}

    orchestrate.write("outage", "")
    assert "Measuring again 2 trials" in orchestrate(*check, expect=1).stderr
    assert {file: file.read_text() for file in files} == stale
    assert [t["verdict"] for t in orchestrate.report("out")["trials"]] == [t["verdict"] for t in fresh]

    (orchestrate.folder / "outage").unlink()
    orchestrate("fix", "out")
    assert all(now in file.read_text() for file in files)


def test_text_that_is_no_unicode_costs_one_trial_and_no_report(orchestrate):
    orchestrate.recipe(changes="def build():\n    raise ValueError('caf\\udce9.wav, or \\u732b \\U0001f408')")
    done = orchestrate(
        "check", "model.py", "precision=fp32", "--out", "out", expect=1, PYTHONIOENCODING="ascii"
    )
    assert "Traceback" not in done.stderr and "caf?.wav" in done.stdout
    assert "caf?.wav, or \u732b \U0001f408" in orchestrate("report", "out", "--format", "csv").stdout
    json.dumps(orchestrate.report("out"), ensure_ascii=False).encode()


def test_a_result_is_stale_once_a_file_that_its_recipe_opened_has_changed(orchestrate):
    orchestrate.recipe(
        changes="""
        def batches():
            open("log.txt", "a").write("a file that it writes counts for nothing")
            return [(torch.ones(4, 8), torch.full((4, 1), float(open("target.txt").read())))]
        """
    )
    losses, said = [], []
    for target in ("1", "1", "9"):
        orchestrate.write("target.txt", target)
        said.append(
            orchestrate("check", "model.py", "precision=fp32", "train.steps=3", "--out", "out").stderr
        )
        losses.append(orchestrate.report("out")["trials"][0]["losses"][0])
    assert "already done" in said[1] and losses[0] == losses[1] < losses[2]
