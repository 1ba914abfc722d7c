"""Clusters that are closer to real ones, and too slow for each run."""

import os
import subprocess
import sys
import sysconfig
import uuid
import venv
import zipfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import requests

from tests.conftest import ROOT
from tests.orchestrator.cluster.faults import findings, stored
from tests.orchestrator.cluster.nodes import Cluster, free_port, kill, parent_of, title, wait_until
from tests.orchestrator.cluster.project import write_project

pytestmark = pytest.mark.slow
_NOT_INSTALLED = ("orchestrate", "__editable__", "hydra", "omegaconf", "rich", "wandb", "jinja2")
_AUTOSCALER = """
cluster_name: growing
max_workers: 2
provider:
  type: external
  module: ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider
  gcs_address: 127.0.0.1:{port}
  head_node_id: {head_id}
  use_node_id_as_ip: true
  disable_node_updaters: true
  disable_launch_config_check: true
  launch_multiple: true
head_node_type: ray.head.default
available_node_types:
  ray.head.default: {{resources: {{CPU: 0}}, node_config: {{}}, max_workers: 0}}
  worker: {{resources: {{CPU: 1, object_store_memory: 200000000}}, node_config: {{}}, max_workers: 2}}
file_mounts: {{}}
cluster_synced_files: []
initialization_commands: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
worker_start_ray_commands: []
"""


@pytest.fixture
def bare_python(tmp_path_factory):
    """A Python with our libraries' files linked in, but not our package, nor what only the client needs."""
    folder = tmp_path_factory.mktemp("python")
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.lower().startswith(_NOT_INSTALLED):
            (packages / entry.name).symlink_to(entry)
    python = str(folder / "bin" / "python")
    assert subprocess.run([python, "-P", "-c", "import orchestrator"], capture_output=True).returncode
    return python


@pytest.fixture
def namespaces():
    """Three hosts, 10.99.0.1 to 3, on a bridge that leads nowhere else."""
    if os.getuid():
        pytest.skip("only root can make network namespaces")
    names = [f"orchestrate-{uuid.uuid4().hex[:8]}" for _ in range(3)]
    with ExitStack() as cleanup:
        for number, name in enumerate(names, 1):
            subprocess.run(["ip", "netns", "add", name], check=True)
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", name])
            on_bridge = [
                f"-n {names[0]} link add port{number} type veth peer name eth0 netns {name}",
                f"-n {names[0]} link set port{number} master eth0 up",
            ]
            for command in (
                *(on_bridge if number > 1 else [f"-n {name} link add eth0 type bridge"]),
                f"-n {name} address add 10.99.0.{number}/24 dev eth0",
                f"-n {name} link set eth0 up",
                f"-n {name} link set lo up",
            ):
                subprocess.run(["ip", *command.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in names]


def _hiding(*folders):
    """`ip netns exec` gives each command its own mounts."""
    mounts = "; ".join(f"mkdir -p '{folder}'; mount -t tmpfs tmpfs '{folder}'" for folder in folders)
    return ["sh", "-ec", f'{mounts}; exec "$@"', "-"]


def test_nodes_that_share_nothing_give_the_local_losses(orchestrate, namespaces, bare_python):
    config, _ = write_project(orchestrate)
    config += ["train.steps=600", "train.checkpoint_every=50"]
    orchestrate("sweep", *config, "--out", "local")
    with Cluster() as cluster:
        for number, start in enumerate((cluster.start_head, cluster.add_node)):
            hidden = _hiding(ROOT, orchestrate.folder, cluster.folder / str(1 - number))
            start(ip=f"10.99.0.{number + 2}", prefix=[*namespaces[number + 1], *hidden], python=bare_python)
        submit = ["-P", "-m", "orchestrator", "submit", *config, "--address", cluster.url, "--out", "far"]
        command = subprocess.Popen(
            [*namespaces[0], sys.executable, *submit],
            cwd=orchestrate.folder,
            env=orchestrate.environment | cluster.environment,
        )
        # The 2-rank trial goes first. Each rank's checkpoints are on its own node alone.
        second = cluster.nodes[1]
        wait_until(
            lambda: list(second.folder.glob("orchestrate-checkpoints-*/**/*.pt")) or command.poll(), 900
        )
        forks = {process.pid: process for process in second.processes() if "fork_server" in title(process)}
        kill(process for process in forks.values() if parent_of(process) in forks)
        assert command.wait(1800) == 0
    assert findings(orchestrate.report("far")) == findings(orchestrate.report("local"))
    resumed = [run for run in stored(orchestrate.folder / "far").values() if run["measured"]["resumed_at"]]
    assert [run["spec"]["world_size"] for run in resumed] == [2]


def test_pip_packages_reach_the_trials(orchestrate):
    wheel = orchestrate.folder / "extra-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as files:
        files.writestr("extra.py", "")
        files.writestr("extra-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1.0\n")
        files.writestr("extra-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        files.writestr("extra-1.0.dist-info/RECORD", "")
    orchestrate.recipe(changes="import extra")
    orchestrate.write("grid.yaml", "sweep: {recipe: [model.py], precision: [fp32]}\ntrain: {steps: 3}")
    with Cluster() as cluster:
        cluster.start_head(settings={"PIP_NO_INDEX": "1", "VIRTUALENV_NO_PERIODIC_UPDATE": "1"})
        submit = ("submit", "grid.yaml", "--address", cluster.url, "--out", "out")
        orchestrate(*submit, f"pip=['{wheel}']", **cluster.environment)
        refused = orchestrate(*submit, "pip=['extra==2']", expect=1, **cluster.environment)
    assert [trial["verdict"] for trial in orchestrate.report("out")["trials"]] == ["stable"]
    assert "No matching distribution found for extra==2" in refused.stderr


def test_a_job_stopped_on_a_cluster_without_tokens_keeps_its_results_and_fails(orchestrate):
    config, gate = write_project(orchestrate)
    gate.touch()
    with Cluster() as cluster:
        cluster.start_head(settings={"RAY_AUTH_MODE": "disabled"})
        command = orchestrate.start("submit", *config, "wrap=none", "--address", cluster.url, "--out", "out")
        job = command.stderr.readline().split()[2]
        wait_until(lambda: stored(orchestrate.folder / "out") or command.poll(), 900)
        requests.post(f"{cluster.url}/api/jobs/{job}/stop", timeout=60).raise_for_status()
        _, errors = command.communicate(timeout=600)
        wait_until(lambda: not cluster.leftovers())
    assert command.returncode == 1 and f"Job {job} was stopped." in errors
    assert [trial["precision"] for trial in orchestrate.report("out")["trials"]] == ["fp32"]


GREEDY_ON_SEED_0 = """
import time

def loss(model, batch, config):
    held = torch.ones(2**30) if config.seed == 0 else None
    time.sleep(2)
    return nn.functional.mse_loss(model(batch[0]), batch[1])
"""


def test_rays_memory_monitor_costs_a_bystander_nothing(orchestrate):
    orchestrate.recipe(changes=GREEDY_ON_SEED_0)
    memory = psutil.virtual_memory()
    threshold = (memory.total - memory.available + 3.5 * 2**30) / memory.total
    with Cluster() as cluster:
        cluster.start_head({"num-cpus": 2}, settings={"RAY_memory_usage_threshold": f"{threshold:.3f}"})
        words = ("precision=fp32", "seed=0,1", "train.steps=4", "--address", cluster.address, "--out", "out")
        orchestrate("check", "model.py", *words, expect=1, **cluster.environment)
    greedy, bystander = orchestrate.report("out")["trials"]
    assert (greedy["verdict"], bystander["verdict"]) == ("error", "stable")
    assert "It was tried 3 times" in greedy["reason"]


def test_a_node_without_a_library_that_every_trial_needs_is_named(orchestrate, bare_python):
    for entry in Path(bare_python).parents[1].glob("lib/*/site-packages/safetensors*"):
        entry.unlink()
    orchestrate.recipe()
    with Cluster() as cluster:
        cluster.start_head(python=bare_python)
        check = ("check", "model.py", "--address", cluster.address)
        assert "has no safetensors" in orchestrate(*check, expect=2, **cluster.environment).stderr


def test_an_autoscaler_is_given_time_to_add_what_it_can(orchestrate):
    """Ray's own autoscaler, with its provider that starts nodes on this machine."""
    head_id, port = "f" * 51 + "00000", free_port()
    config = _AUTOSCALER.format(head_id=head_id, port=port)
    settings = dict.fromkeys(
        ("RAY_FAKE_CLUSTER", "RAY_enable_autoscaler_v2", "AUTOSCALER_UPDATE_INTERVAL_S"), "1"
    )
    settings |= dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), head_id)
    settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps the new nodes on loopback
    options = {
        "num-cpus": 0,
        "port": port,
        "autoscaling-config": orchestrate.write("a.yaml", config),
    }
    orchestrate.recipe()
    with Cluster() as cluster:
        cluster.start_head(options, ip="127.0.0.1", settings=settings)
        check = ("check", "model.py", "precision=fp32", "train.steps=3", "--address", f"127.0.0.1:{port}")
        refused = orchestrate(*check, "world_size=4", expect=2, **cluster.environment)
        orchestrate(*check, "world_size=2", "--out", "out", **cluster.environment)
    assert "needs 4 CPUs" in refused.stderr and "have 2 CPUs. That is with all it can add." in refused.stderr
    assert [trial["verdict"] for trial in orchestrate.report("out")["trials"]] == ["stable"]
