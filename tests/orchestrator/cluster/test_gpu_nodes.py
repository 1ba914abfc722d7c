"""A real Ray whose nodes claim GPUs, and which starts as KubeRay starts it. No trial trains."""

import json
import subprocess
import sys

import pytest

from tests.orchestrator.cluster.nodes import Cluster

SURVEY = """
import json, sys
from orchestrator.config.identity import identified
from orchestrator.config.loading import load_check
from orchestrator.scheduling.capacity import Capacity
from orchestrator.scheduling.on_ray.executors import JoinedRay

sweep = load_check("clip", ["device=cuda"])
with JoinedRay(sweep, sys.argv[1]) as executor:
    machine, _ = executor.survey()
ids = [trial.id for trial in identified(sweep, machine).trials]
print(json.dumps({"ids": ids, "demand": Capacity(machine, sweep.resources, []).demand(1)}))
"""
# In a fork server's place stands one that notes each rank's request, and answers once it has all six.
SIX_RANKS = """
import json, socket, sys, tempfile, threading
from orchestrator.definitions import Machine, Resources
from orchestrator.scheduling.capacity import Capacity
from orchestrator.scheduling.on_ray import connection
from orchestrator.scheduling.scheduler import Scheduler
from orchestrator.scheduling.supervisor import Share
from orchestrator.scheduling.work import Work
from orchestrator.workers.schema.messages import encode
from orchestrator.workers.schema.records import Measurements
from orchestrator.workers.schema.spec import Spec

def serve():
    ranks = [listener.accept()[0] for _ in range(6)]
    requests.extend(json.loads(rank.makefile().readline()) for rank in ranks)
    for rank in ranks:
        rank.sendall(json.dumps(encode(Measurements())).encode() + b"\\n")
    for rank in ranks:
        rank.recv(1)
        rank.close()

with tempfile.TemporaryDirectory(dir="/tmp") as folder, connection.joined_ray(sys.argv[1]):
    from orchestrator.scheduling.on_ray.cluster import RayNodes, live_nodes

    listener, requests = socket.create_server(f"{folder}/socket", family=socket.AF_UNIX), []
    threading.Thread(target=serve, daemon=True).start()
    capacity = Capacity(Machine("cuda"), Resources(), list(live_nodes().values()))
    nodes = RayNodes(capacity, lambda work: Share(work, range(0), Resources(), folder, f"{folder}/socket"))
    scheduler = Scheduler(nodes, Resources(retries=0))
    scheduler.add(Work(Spec("clip", world_size=6, device="cuda")))
    *_, ended = filter(None, scheduler.run())
    assert not ended.outcome.trouble, ended
print(json.dumps(requests))
"""


def run(script, cluster, orchestrate):
    done = subprocess.run(
        [sys.executable, "-c", script, cluster.address],
        cwd=orchestrate.folder,
        env=orchestrate.environment | cluster.environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def grown(module_orchestrate):
    """The cluster with six GPUs on two workers, and what a sweep made of it while it had none."""
    with Cluster() as cluster:
        kuberay = {"KUBERAY_GEN_RAY_START_CMD": "ray start --head --no-monitor"}
        cluster.start_head({"num-cpus": 0, "include-dashboard": "false"}, settings=kuberay)
        from_zero = run(SURVEY, cluster, module_orchestrate)
        for cards in ("4,5,6,7", "0,1"):
            count = len(cards.split(","))
            # As under Slurm, every worker's environment lists all of the job's cards on its node.
            settings = {"CUDA_VISIBLE_DEVICES": cards, "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
            kind = json.dumps({"accelerator_type:A100": 1})
            cluster.add_node({"num-cpus": count, "num-gpus": count, "resources": kind}, settings=settings)
        yield cluster, from_zero


@pytest.mark.slow
def test_a_gpu_node_that_is_up_changes_neither_ids_nor_what_kuberay_is_asked_for(grown, module_orchestrate):
    cluster, from_zero = grown
    assert run(SURVEY, cluster, module_orchestrate) == from_zero
    assert from_zero["demand"] == {"CPU": 1, "GPU": 1}


@pytest.mark.slow
def test_each_rank_has_its_own_gpu_and_sees_those_of_the_trials_other_share_on_its_node(
    grown, module_orchestrate
):
    requests = run(SIX_RANKS, grown[0], module_orchestrate)
    visible = [request["environment"]["CUDA_VISIBLE_DEVICES"] for request in requests]
    assert sorted(visible) == ["0,1"] * 2 + ["4,5,6,7"] * 4
    jobs = [request["job"]["content"] for request in requests]
    own = [cards.split(",")[job["gpu"]] for cards, job in zip(visible, jobs, strict=True)]
    assert sorted(own) == ["0", "1", "4", "5", "6", "7"]
    assert len({job["rendezvous"] for job in jobs}) == 1
