import argparse
import json
import re
import shutil
from dataclasses import replace

import pytest

from orchestrator.commands import publish as command
from orchestrator.definitions import Fix
from orchestrator.errors import InputError
from orchestrator.judging.results import Results
from orchestrator.store import Store
from orchestrator.tracking.content import content_of
from orchestrator.workers.schema.records import Measurements, Series, Watched
from tests.orchestrator.tracking.offline_files import offline_runs
from tests.orchestrator.tracking.stand_in import KEY, RateLimit
from tests.orchestrator.tracking.sweeps import overflowed, stalling, stored, trained, trial

TWIN, GOOD, BAD = (trial(mode, **{"train.lr": 0.01}) for mode in ("fp32", "bf16-mixed", "fp16-mixed"))
FIX = Fix(["layers.1.down"], ["fp32_modules=[layers.1.down]"], verified=True)
SECTIONS = ["Verdicts", "Loss against the twin", "Loss scale", "Gradients", "Headroom", "Memory"]


def publish(folder, *overrides):
    return command.run(argparse.Namespace(folder=folder, overrides=list(overrides), to="wandb"))


def three_trials(folder):
    good = trained(peak=2_000_000, offset=2**-10, validation={"loss": Series([0, 12], [5.5, 1.5])})
    return stored(folder, [(TWIN, trained()), (GOOD, good), (BAD, overflowed())])


def texts(values):
    """So that NaN equals itself."""
    return [str(float(value)) for value in values]


def table(folder, name):
    (path,) = folder.glob(f"wandb/*-summary/files/media/table/{name}_*.json")
    found = json.loads(path.read_text())
    return [dict(zip(found["columns"], row, strict=True)) for row in found["data"]]


def conditions_in(tree):
    if tree.get("key"):
        return [tree]
    return [condition for branch in tree["filters"] for condition in conditions_in(branch)]


@pytest.fixture
def impatient(monkeypatch):
    """wandb gives up after 4 s, so that a short rate limit outlasts it."""
    for name in ("HTTP", "INIT", "FINISH"):
        monkeypatch.setenv(f"WANDB_{name}_TIMEOUT", "4")


def test_offline_files_hold_every_trial_step_and_summary_value_once(tmp_path, server):
    crashed, waiting = trial(recipe="=1+1"), trial("bf16-true", recipe="=1+1")
    earlier = [(result.trial, result.measured) for result in Results(three_trials(tmp_path)).finished]
    store = stored(tmp_path, [*earlier, (crashed, Measurements("error", "It crashed.")), (waiting, None)])
    store.save_text("checkpoints/a/weights.pt", "large")
    store.save_text("report.html", "<p>")
    assert publish(tmp_path, "wandb.mode=offline", "wandb.group=nightly") == 0

    runs = {run.config.get("trial"): run for run in offline_runs(tmp_path)}
    assert set(runs) == {TWIN.id, GOOD.id, BAD.id, crashed.id, None}
    assert {run.group for run in runs.values()} == {"nightly"}
    for result in Results(store).finished:
        run, measured = runs[result.trial.id], result.measured
        steps = [row for row in run.history if "loss" in row]
        assert [(row["_step"], row["step"]) for row in steps] == [(n, n) for n in range(len(measured.losses))]
        curves = {"loss": measured.losses, "grad_norm": measured.grad_norms, "lr": measured.learning_rates}
        for name, values in (
            curves | {"loss_scale": measured.loss_scales, "applied": measured.applied}
        ).items():
            assert texts(row[name] for row in steps) == texts(values)
        for name, value in result.metrics.items():
            assert run.summary[name] == ("nan" if value != value else value)
        assert run.summary["verdict"] == result.verdict in run.tags
        assert run.exit_code == (result.verdict == "error")
    good, bad = runs[GOOD.id], runs[BAD.id]
    assert {"precision": "bf16-mixed", "train.lr": 0.01, "seed": 0}.items() <= good.config.items()
    assert [row["twin/gap"] for row in good.history if "twin/gap" in row] == pytest.approx([2**-10] * 12)
    assert {r["step"]: r["validation/loss"] for r in good.history if "validation/loss" in r} == {
        0: 5.5,
        12: 1.5,
    }
    assert [row["nonfinite"] for row in bad.history if "loss" in row] == [0, 0, 0, 1]
    assert bad.summary["fault_module"] == "layers.1.down" and "fault:overflow" in bad.tags

    assert runs[None].summary["recommended/net"] == "precision=bf16-mixed wrap=none train.lr=0.01"
    files = {f"trials/{name}.json" for name in runs if name}
    assert runs[None].artifacts["sweep"] == {"sweep.json", "report.html", *files}
    assert {row["id"] for row in table(tmp_path, "results")} == set(runs) - {None}
    assert table(tmp_path, "verdicts")[0]["fp16-mixed"] == "✕ broken: overflow in layers.1.down"
    assert {row["set_up"] for row in table(tmp_path, "memory_against_time") if row["pareto"]} == {
        "bf16-mixed train.lr=0.01"
    }

    untouched = list(tmp_path.glob(f"wandb/offline-run-*-{GOOD.id}"))
    store.save_fix(BAD.id, FIX)
    assert publish(tmp_path, "wandb.mode=offline", "wandb.group=nightly") == 0
    again = offline_runs(tmp_path)
    assert sorted(run.id for run in again) == sorted(run.id for run in runs.values())
    assert list(tmp_path.glob(f"wandb/offline-run-*-{GOOD.id}")) == untouched
    (fixed,) = [run for run in again if "fix:verified" in run.tags]
    assert fixed.id == bad.id and fixed.summary["fix_overrides"] == "fp32_modules=[layers.1.down]"
    assert server.bodies == []


def test_an_outlook_is_on_its_run_and_in_the_tables_and_each_variant_has_its_advice(tmp_path):
    doomed = trial("bf16-true", width=1)
    plain = [
        (trial(width=1), trained()),
        (trial(width=2), trained()),
        (trial("bf16-mixed", width=2), trained()),
    ]
    stored(tmp_path, [*plain, (doomed, stalling(peak=1000))])
    assert publish(tmp_path, "wandb.mode=offline") == 0
    runs = {run.config.get("trial"): run for run in offline_runs(tmp_path)}
    run = runs[doomed.id]
    assert {"stable", "outlook:stalled"} <= set(run.tags) and run.summary["outlook"] == "stalled in head"
    lost = {row["step"]: row["probe/lost_updates"] for row in run.history if "probe/lost_updates" in row}
    assert lost == {0: 0, 8: 0.08} and runs[None].summary["count/outlook"] == 1
    assert table(tmp_path, "verdicts")[0]["bf16-true"] == "✓ stable; outlook: stalled in head"
    assert [(row["overrides"], row["note"]) for row in table(tmp_path, "recommendations")] == [
        ("precision=fp32 wrap=none width=1", ""),
        ("precision=fp32 wrap=none width=2", "A tie with bf16-mixed."),
    ]


def test_a_watched_runs_rows_have_their_real_steps(tmp_path):
    measured = trained(3, watched=Watched(steps=24, stride=8, ended=True))
    (result,) = Results(stored(tmp_path, [(replace(TWIN, watched=True), measured)])).finished
    content = content_of(result, None)
    assert [row["step"] for row in content.rows if "loss" in row] == [0, 8, 16]
    assert "emulated" not in content.tags


def test_publishing_again_from_another_machine_updates_the_same_runs(tmp_path, server, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_RUN_ID", "meant-for-another-script")
    store = three_trials(tmp_path / "here")
    store.save_fix(BAD.id, Fix(tried=["fp32_modules"]))
    assert publish(tmp_path / "here") == 0
    assert f"{server.url}/team/orchestrate?nw=" in capsys.readouterr().out
    bad = server.runs[f"5eed1234-{BAD.id}"]
    history = texts(row.get("loss", 0) for row in bad.history)
    assert history[:4] == texts([5, 3, 1 + 4 / 3, "nan"]) and "fix:none" in bad.fields["tags"]
    assert server.uploads["sweep-5eed1234/sweep.json"] == (tmp_path / "here/sweep.json").read_bytes()

    bad.fields["tags"].append("mine")
    server.deleted.add(f"5eed1234-{GOOD.id}")
    del server.runs[f"5eed1234-{GOOD.id}"]
    store.save_fix(BAD.id, FIX)
    shutil.copytree(tmp_path / "here", tmp_path / "there", ignore=shutil.ignore_patterns("wandb"))
    assert publish(tmp_path / "there") == 0
    assert set(server.runs) == {f"5eed1234-{name}" for name in (TWIN.id, f"{GOOD.id}-2", BAD.id, "summary")}
    assert texts(row.get("loss", 0) for row in bad.history) == history
    assert set(bad.fields["tags"]) == {"mine", "broken", "emulated", "fault:overflow", "fix:verified"}
    assert bad.summary["fix_overrides"] == "fp32_modules=[layers.1.down]"

    (view,) = server.views
    section = json.loads(view["spec"])["section"]
    assert [found["name"] for found in section["panelBankConfig"]["sections"]] == SECTIONS
    assert section["settings"]["maxRuns"] == 4
    (wanted,) = conditions_in(section["runSets"][0]["filters"])
    assert (wanted["key"]["section"], wanted["op"]) == ("config", "=")
    for run in server.runs.values():
        assert json.loads(run.fields["config"])[wanted["key"]["name"]]["value"] == wanted["value"]
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in content for content in written + server.bodies)


@pytest.mark.parametrize(
    ("key", "trouble", "said"),
    [
        (None, {}, "no API key"),
        ("f" * 40, {}, "<key> is not a valid key"),
        (KEY, {"graphql": "hang"}, "cannot be reached"),
        (KEY, {"file_stream": 403}, "refused"),
        (KEY, {"file_stream": "hang"}, "Timed out"),
        (KEY, {"sweep.json": 403}, "refused"),
    ],
    ids=["no key", "bad key", "no answer", "curves refused", "curves hang", "artifact refused"],
)
def test_a_failure_to_publish_exits_1_and_says_why(tmp_path, server, monkeypatch, capsys, key, trouble, said):
    stored(tmp_path, [(TWIN, trained())])
    monkeypatch.setenv("WANDB_API_KEY", key) if key else monkeypatch.delenv("WANDB_API_KEY")
    if "hang" in trouble.values():
        monkeypatch.setenv("WANDB_HTTP_TIMEOUT" if "graphql" in trouble else "WANDB_FINISH_TIMEOUT", "1")
    server.trouble = trouble
    assert publish(tmp_path) == 1
    message = capsys.readouterr().err
    assert said in message and f"orchestrate publish {tmp_path}" in message


@pytest.mark.parametrize(
    ("trigger", "scope"),
    [
        pytest.param("Viewer", "/", marks=pytest.mark.slow),
        (BAD.id, "/"),
        (BAD.id, "file_stream"),
        pytest.param("UpsertView2", "/", marks=pytest.mark.slow),
    ],
    ids=["logging in", "opening a run", "its curves", "the workspace"],
)
def test_a_rate_limit_is_waited_out_and_everything_arrives_once(tmp_path, server, impatient, trigger, scope):
    three_trials(tmp_path)
    server.limit = RateLimit(trigger, 6, scope)
    assert publish(tmp_path) == 0
    assert server.limit.ends and len(server.views) == 1
    assert [run.exit_code for run in server.runs.values()] == [0] * 4
    for result in Results(Store(tmp_path)).finished:
        history = server.runs[f"5eed1234-{result.trial.id}"].history
        assert texts(row["loss"] for row in history if "loss" in row) == texts(result.measured.losses)


def test_a_long_rate_limit_is_reported_and_the_next_try_sends_only_what_is_left(
    tmp_path, server, impatient, capsys
):
    three_trials(tmp_path)
    server.limit = RateLimit("UpsertView2", 3600)
    assert publish(tmp_path) == 1
    assert re.search("busy for 3,[56]", capsys.readouterr().err)
    server.limit, server.opened = None, []
    assert publish(tmp_path) == 0
    assert server.opened == [] and len(server.views) == 1


@pytest.mark.parametrize("override", ["wandb.mode=disabled", "train.steps=3", "wandb.mod=online"])
def test_an_override_that_cannot_publish_is_bad_usage(tmp_path, override):
    three_trials(tmp_path)
    with pytest.raises(InputError, match=override.split("=")[0]):
        publish(tmp_path, override)
