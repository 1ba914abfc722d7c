"""One sweep's life as a Ray job, on a head and a second node, and the ways a submission is refused."""

import json
import os
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.orchestrator.cluster.faults import findings, stored
from tests.orchestrator.cluster.nodes import free_port, kill, title, wait_until
from tests.orchestrator.cluster.project import write_project

KEY = "0123456789abcdef" * 2 + "01234567"
WAITS_FOR_A_GATE = """
import os, time

def loss(model, batch):
    while os.path.exists(GATE):
        time.sleep(0.1)
    return model(batch[0]).sum()
"""
TWO_ROUNDS = """
import sys
from orchestrator.config.loading import load_check
from orchestrator.scheduling.on_ray import connection, executors
from orchestrator.scheduling.work import Work

connection.import_ray(sys.argv[1])
from orchestrator.scheduling.on_ray import cluster

cluster._LULL = 8.0
grid = ["world_size=1,2", "resources.wait=60"]
sweep = load_check("model.py", ["precision=fp32", "device=cpu", "train.steps=1", *grid])
with executors.JoinedRay(sweep, sys.argv[1]) as executor:
    for trial in sweep.trials:
        ((work, outcome),) = executor.run_all([Work(trial.spec)])
        assert work.attempts == 1 and not outcome.trouble, (work, outcome)
"""


@pytest.fixture(scope="module")
def life(cluster, module_orchestrate):
    """Submitted, watched, interrupted, killed, fetched and submitted again."""
    shell, seen = module_orchestrate, SimpleNamespace()
    config, gate = write_project(shell)
    seen.local = shell("sweep", *config, "--out", "local")
    elsewhere = f"http://127.0.0.1:{free_port()}"
    environment = cluster.environment | {
        "RAY_ADDRESS": elsewhere,
        "RAY_API_SERVER_ADDRESS": elsewhere,
        "WANDB_API_KEY": KEY,
    }
    submit = ["submit", *config, "wandb.mode=offline", "--address", cluster.url]

    def fetch(job, out, expect=0):
        return shell("fetch", job, "--address", cluster.url, "--out", out, expect=expect, **environment)

    gate.touch()
    seen.job = shell(*submit, "--no-wait", **environment).stdout.strip()
    (seen.folder,) = (shell.folder / "sweeps").iterdir()
    attached = shell.start(*submit, **environment)
    wait_until(lambda: len(stored(seen.folder)) == 2 or attached.poll() is not None, 600)
    attached.send_signal(signal.SIGINT)
    seen.interrupted = (attached.communicate()[1], attached.returncode)
    seen.status_after_interrupt = cluster.ask(f"jobs/{seen.job}")["status"]
    seen.while_running = fetch(seen.job, "while running")
    seen.other = shell(*submit, "pip=[six]", "--out", seen.folder, expect=2, **environment)

    kill(process for process in cluster.leftovers() if "orchestrator.submission" in title(process))
    wait_until(lambda: cluster.ask(f"jobs/{seen.job}")["status"] == "FAILED")
    gate.unlink()
    seen.before_resuming = stored(seen.folder)
    seen.resumed = shell(*submit, **environment)
    seen.last_job = re.search(r"Submitted job (\S+)", seen.resumed.stderr)[1]
    seen.fetch, seen.shell = fetch, shell
    return seen


def test_a_submitted_sweep_has_the_local_losses_even_with_a_rank_on_each_node(life):
    local = life.shell.report("local")
    assert sorted(trial["world_size"] for trial in local["trials"]) == [1, 1, 2]
    assert all(len(trial["losses"]) == 12 for trial in local["trials"])
    assert findings(life.shell.report(life.folder)) == findings(local)


def test_it_ends_with_the_table_and_files_of_a_local_sweep(life):
    name = str(life.folder.relative_to(life.shell.folder))
    assert life.resumed.stdout.replace(name, "local") == life.local.stdout
    assert stored(life.folder).keys() == stored(life.shell.folder / "local").keys()
    assert (life.folder / "report.html").stat().st_size > 10_000


def test_no_shell_reads_an_override(life, cluster):
    """That it arrived whole, the recipe checks."""
    assert "touch" not in cluster.ask(f"jobs/{life.job}")["entrypoint"]
    assert not [*cluster.folder.rglob("expanded"), *life.shell.folder.rglob("expanded")]


def test_ctrl_c_leaves_the_job_running_and_says_how_to_stop_it(life, cluster):
    errors, code = life.interrupted
    assert (code, life.status_after_interrupt) == (130, "RUNNING")
    assert f"Attached to job {life.job}" in errors
    assert f"ray job stop {life.job} --address {cluster.url}" in errors
    assert f"orchestrate fetch {life.job}" in errors


def test_fetch_brings_what_has_finished_without_waiting(life):
    assert "still running" in life.while_running.stderr
    assert [t["precision"] for t in life.shell.report("while running")["trials"]] == ["fp32", "fp32"]


def test_another_sweep_may_not_share_the_folder_of_a_running_job(life):
    assert "in use for another config" in life.other.stderr


def test_submitting_again_runs_only_what_is_missing(life):
    assert "2 already done" in life.resumed.stderr
    assert len(life.before_resuming) == 2
    assert life.before_resuming.items() <= stored(life.folder).items()


def test_the_wandb_key_stays_with_the_client_which_publishes(life, cluster):
    assert KEY not in json.dumps([cluster.ask("jobs/"), cluster.ask(f"jobs/{life.last_job}/logs")])
    unpacked = list(cluster.folder.rglob("sweep.json"))
    assert unpacked and not any(KEY in file.read_text() for file in unpacked)
    assert "3 runs" in life.resumed.stderr
    assert list((life.folder / "wandb").rglob("*.wandb"))


def test_a_log_that_was_rotated_away_costs_no_result(life, cluster):
    (log,) = cluster.folder.glob(f"0/r/session_2*/logs/job-driver-{life.last_job}.log")
    log.write_text("".join(log.read_text().splitlines(keepends=True)[-2:]))
    life.fetch(life.last_job, "another machine")
    assert stored(life.shell.folder / "another machine") == stored(life.folder)


def test_a_job_leaves_no_process(life, cluster):
    wait_until(lambda: not cluster.leftovers() and not life.shell.processes(), 60)


@pytest.mark.slow
def test_a_plain_ray_job_runs_a_sweep_and_keeps_it_out_of_the_cache(cluster, orchestrate):
    orchestrate.recipe()
    check = ["python", "-P", "-m", "orchestrator", "check", "model.py", "precision=fp32", "train.steps=3"]
    submit = ["job", "submit", "--address", cluster.url, "--working-dir", ".", "--"]
    done = subprocess.run(
        [sys.executable, "-m", "ray.scripts.scripts", *submit, *check],
        cwd=orchestrate.folder,
        env=os.environ | cluster.environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (folder,) = cluster.folder.glob("0/.orchestrate/sweeps/check-model-*")
    assert [trial["verdict"] for trial in orchestrate.report(folder)["trials"]] == ["stable"]


@pytest.mark.slow
def test_an_idle_node_is_let_go_while_the_last_trial_runs_and_taken_again_for_new_work(cluster, orchestrate):
    gate, log = orchestrate.write("gate", ""), orchestrate.folder / "driver.log"
    orchestrate.recipe(changes=f"{WAITS_FOR_A_GATE}GATE = {str(gate)!r}")
    with log.open("w") as errors:
        driver = subprocess.Popen(
            [sys.executable, "-c", TWO_ROUNDS, cluster.address],
            cwd=orchestrate.folder,
            env=orchestrate.environment | cluster.environment,
            stderr=errors,
        )

    def hosts():
        assert driver.poll() is None, log.read_text()
        return sum("ray::Host" in title(process) for process in cluster.leftovers())

    wait_until(lambda: hosts() == 2)
    wait_until(lambda: hosts() == 1)
    gate.unlink()
    assert driver.wait(300) == 0, log.read_text()


def test_data_that_no_node_has_is_refused_before_any_trial(cluster, orchestrate):
    missing = orchestrate.folder / "corpus.tsv"
    words = ("submit", "conf/amp.yaml", f"data.path={missing}", "--address", cluster.url, "--out", "out")
    errors = orchestrate(*words, expect=2, **cluster.environment).stderr
    assert errors.count(f"{missing}: no such file or folder on node 127.0.0.") == 1
    assert not (orchestrate.folder / "out").exists()


@pytest.mark.parametrize(("token", "message"), [("", "needs an"), ("wrong", "refused the")])
def test_a_missing_or_wrong_token_is_named(cluster, orchestrate, token, message):
    environment = {"HOME": str(orchestrate.folder)} | ({"RAY_AUTH_TOKEN": token} if token else {})
    errors = orchestrate("submit", "conf/amp.yaml", "--address", cluster.url, expect=1, **environment).stderr
    assert errors.startswith(f"The Ray cluster at {cluster.url} {message} authentication token.")


def test_an_unknown_job_is_bad_input(cluster, orchestrate):
    words = ("fetch", "no/such job", "--address", cluster.url, "--out", "out")
    assert 'no job "no/such job"' in orchestrate(*words, expect=2, **cluster.environment).stderr
