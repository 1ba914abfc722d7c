"""`publish --to tensorboard` and `--to mlflow`, read back by each one's own reader."""

import json
import math
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

from orchestrator.cli import main
from orchestrator.definitions import Fix
from orchestrator.judging.results import Results
from orchestrator.store import Store
from orchestrator.tracking.live import LiveTracker
from orchestrator.tracking.publication import Publication
from orchestrator.workers.schema.records import Check, Finding, Measurements, Series, Watched
from tests.orchestrator.tracking.sweeps import overflowed, stored, trained, trial

SECRET = "hf_" + "a1B2c3" * 6
LEAK = Finding("padding", "Padding moves the real frames by 36%.", "Mask them first.", module="conv")
NO_ROOM = Check("gradients", "skipped", "There was no room for a replay.")
SOUND, BROKEN, FAILED = (
    trial(),
    trial("fp16-mixed"),
    trial(recipe="../odd name.py", **{"model.sizes": [1, 2]}),
)
# Refuses every connection, and says whether MLflow made its telemetry client.
SEALED = """
import sys
def refuse(event, details):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("tried", details)
        raise OSError(event)
sys.addaudithook(refuse)
from orchestrator.cli import main
code = main(sys.argv[1:])
from mlflow.telemetry import get_telemetry_client
print("telemetry:", get_telemetry_client())
sys.exit(code)
"""


def sweep_in(folder):
    sound = trained(3, findings=[LEAK], checks=[NO_ROOM], validation={"f1@5": Series([2], [0.25])})
    failed = Measurements("error", f"401 for {SECRET}", "Traceback of mine", files_read={"private.csv": "1"})
    with_arguments = replace(FAILED, spec=replace(FAILED.spec, script_args=["-p", "opensesame"]))
    return stored(folder, [(SOUND, sound), (BROKEN, overflowed()), (with_arguments, failed)])


class TensorBoard:
    name = "tensorboard"

    def runs(self, store):
        reader = EventMultiplexer(size_guidance={"scalars": 0}).AddRunsFromDirectory(
            f"{store.folder}/tensorboard"
        )
        for run, tags in reader.Reload().Runs().items():
            curves = {tag: [(p.step, p.value) for p in reader.Scalars(run, tag)] for tag in tags["scalars"]}
            texts = {
                tag: b"".join(
                    text for each in reader.Tensors(run, tag) for text in each.tensor_proto.string_val
                ).decode()
                for tag in tags["tensors"]
            }
            yield run.rpartition("_")[2], curves, texts

    def everything(self, store):
        return b"".join(bytes(file) + file.read_bytes() for file in store.folder.glob("tensorboard/*/*"))


class MLflow:
    name = "mlflow"

    def __init__(self, database):
        import mlflow

        self.database, self.client = database, mlflow.MlflowClient()

    def found(self):
        experiment = self.client.get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"])
        return self.client.search_runs([experiment.experiment_id])

    def runs(self, store):
        for run in self.found():
            histories = {
                name: self.client.get_metric_history(run.info.run_id, name) for name in run.data.metrics
            }
            curves = {name: sorted((p.step, p.value) for p in points) for name, points in histories.items()}
            yield run.data.params["trial"], curves, run.data.tags

    def everything(self, store):
        return b"".join(file.read_bytes() for file in self.database.parent.glob("mlflow.db*"))


@pytest.fixture(scope="module")
def first_use(tmp_path_factory):
    """With none of MLflow's settings, and nothing that tells it of a test. Its database serves the others."""
    folder = tmp_path_factory.mktemp("first")
    sweep_in(folder / "sweep")
    done = subprocess.run(
        [sys.executable, "-c", SEALED, "publish", "sweep", "--to", "mlflow"],
        cwd=folder,
        env={
            "HOME": str(folder),
            "PYTHONPATH": str(Path(__file__).parents[3]),
            "MLFLOW_DISABLE_TELEMETRY": "false",
        },
        capture_output=True,
        text=True,
    )
    return folder / "mlflow.db", done


@pytest.fixture
def mlflow(first_use, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{first_use[0]}")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    monkeypatch.chdir(tmp_path)
    return MLflow(first_use[0])


@pytest.fixture(params=["tensorboard", "mlflow"])
def tracker(request):
    return request.getfixturevalue("mlflow") if request.param == "mlflow" else TensorBoard()


def published(store, tracker):
    assert main(["publish", str(store.folder), "--to", tracker.name]) == 0
    runs = list(tracker.runs(store))
    by_trial = {name: (curves, texts) for name, curves, texts in runs}
    assert len(by_trial) == len(runs)
    return by_trial


def test_its_reader_finds_each_trials_losses_and_verdict_and_no_secret(tmp_path, tracker):
    store = sweep_in(tmp_path / "sweep")
    old = store.path(FAILED.id)  # release 0.1 stored secrets in clear
    old.write_text(old.read_text().replace("<hidden:TOKEN>", SECRET))
    runs = published(store, tracker)
    assert {name: texts["verdict"] for name, (_, texts) in runs.items()} == {
        SOUND.id: "stable",
        BROKEN.id: "broken",
        FAILED.id: "error",
    }
    curves, texts = runs[SOUND.id]
    assert curves["loss"] == [(0, 5), (1, 3), (2, pytest.approx(7 / 3))]
    assert curves["summary/peak_bytes"] == [(0, 4e6)]
    assert [points for name, points in curves.items() if name.startswith("validation/f1")] == [[(2, 0.25)]]
    assert all(part in texts["findings"] for part in ("padding in conv", LEAK.message, LEAK.cure))
    assert f"gradients: {NO_ROOM.reason}" in texts["skipped_checks"]
    curves, texts = runs[BROKEN.id]
    assert math.isnan(curves["loss"][3][1]) and curves["nonfinite"] == [(0, 0), (1, 0), (2, 0), (3, 1)]
    assert texts["fault"] == "overflow in layers.1.down"
    assert "401 for <hidden:" in runs[FAILED.id][1]["reason"]
    sent = tracker.everything(store).decode(errors="replace")
    assert [text for text in (SECRET, "opensesame", "Traceback of mine", "private.csv") if text in sent] == []


def test_publishing_again_brings_runs_up_to_date_and_doubles_nothing(tmp_path, tracker):
    store = sweep_in(tmp_path / "sweep")
    first = published(store, tracker)
    assert json.dumps(published(store, tracker), sort_keys=True) == json.dumps(first, sort_keys=True)

    store.save_fix(BROKEN.id, Fix(overrides=["fp32_modules=[head]"]))
    store.save(FAILED, trained(2))
    store.save(SOUND, trained(2, offset=1))
    runs = published(store, tracker)
    assert "fp32_modules=[head]" in runs[BROKEN.id][1]["fix"]
    assert [step for step, _ in runs[BROKEN.id][0]["loss"]] == [0, 1, 2, 3]
    assert runs[FAILED.id][0]["loss"] == [(0, 5), (1, 3)] and "401" not in str(runs[FAILED.id][1])
    assert runs[SOUND.id][0]["loss"] == [(0, 6), (1, 4)] and "findings" not in runs[SOUND.id][1]


def test_a_watched_run_that_was_killed_is_published_as_lost(tmp_path, monkeypatch, capsys):
    store = stored(tmp_path, [(replace(SOUND, watched=True), trained(2, watched=Watched(steps=8, stride=4)))])
    curves, texts = published(store, TensorBoard())[SOUND.id]
    assert texts["ended"] == "lost" and curves["loss"] == [(0, 5), (4, 3)]

    def as_wandb_sees_it(*_):
        return Publication(problem=f"It was {Results(Store(tmp_path)).finished[0].ended}.")

    monkeypatch.setattr(LiveTracker, "publish", as_wandb_sees_it)
    main(["publish", str(tmp_path), "wandb.mode=offline"])
    assert "It was lost." in capsys.readouterr().err


def test_tensorboard_drops_a_trial_that_left_the_sweep_and_no_file_of_the_users(tmp_path):
    store = sweep_in(tmp_path)
    published(store, TensorBoard())
    (ours,) = tmp_path.glob(f"tensorboard/*{BROKEN.id}/*")
    hers = shutil.copy(ours, ours.with_name("events.out.tfevents.1.laptop"))
    store.save_sweep(replace(store.sweep(), trials=[SOUND]))
    assert published(store, TensorBoard()).keys() == {SOUND.id, BROKEN.id}
    assert list(ours.parent.iterdir()) == [hers]


def test_mlflow_uses_its_default_store_and_contacts_no_one(first_use):
    database, done = first_use
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        f'MLflow: sent 3 runs to the experiment "orchestrate" at sqlite:///{database}',
        "telemetry: None",
    ]


def test_mlflow_goes_on_with_a_run_that_was_cut_off_and_keeps_the_users_tags(tmp_path, mlflow, monkeypatch):
    store = stored(tmp_path / "sweep", [(BROKEN, overflowed())])
    with monkeypatch.context() as outage:
        outage.setattr(type(mlflow.client), "set_terminated", lambda *_: 1 / 0)
        assert main(["publish", str(store.folder), "--to", "mlflow"]) == 1
    (cut_off,) = mlflow.found()
    mlflow.client.set_tag(cut_off.info.run_id, "owner", "ada")
    curves, texts = published(store, mlflow)[BROKEN.id]
    assert texts["owner"] == "ada" and len(curves["grad_norm"]) == 4 and len(curves["summary/steps"]) == 1
    assert [run.info.status for run in mlflow.found()] == ["FINISHED"]


def test_an_mlflow_server_that_is_down_gets_a_message_without_its_password(
    tmp_path, mlflow, monkeypatch, capsys
):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ada:Zx81kQp2w@127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        assert main(["publish", str(sweep_in(tmp_path / "sweep").folder), "--to", "mlflow"]) == 1
    said = capsys.readouterr().err
    assert "not everything was published" in said and "127.0.0.1" in said and "Zx81kQp2w" not in said


@pytest.mark.parametrize("name", ["tensorboard", "mlflow"])
def test_bad_usage_is_refused_before_anything_is_written(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    sweep_in(tmp_path / "sweep")
    before = set(tmp_path.rglob("*"))
    assert main(["publish", "nothing", "--to", name]) == 2
    assert main(["publish", "sweep", "--to", name, "wandb.project=mine"]) == 2
    monkeypatch.setitem(sys.modules, name, None)
    assert main(["publish", "sweep", "--to", name]) == 2
    said = capsys.readouterr().err
    assert all(part in said for part in ("not a sweep folder", "takes no keys", f"pip install '.[{name}]'"))
    assert set(tmp_path.rglob("*")) == before
