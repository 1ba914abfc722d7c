"""`sweep --address` on two nodes that fail, are too few, or come late."""

import pytest

from tests.orchestrator.cluster.faults import Faults, stored

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def faults(cluster, module_orchestrate):
    return Faults(cluster, module_orchestrate)


def test_a_numerical_failure_is_never_retried(faults):
    verdicts = sorted(verdict for verdict, _, _ in faults.expected.values())
    assert verdicts == ["broken"] * 2 + ["stable"] * 4
    assert len(set(faults.passes)) == sum(run["spec"]["world_size"] for run in faults.undisturbed.values())


def test_kills_change_no_result_and_retries_start_from_checkpoints(faults):
    played = faults.play(seed=0, victims=["node", "trial", "actor", "driver"])
    assert played.commands == 2
    assert played.resumed_from_checkpoints


def test_fix_runs_on_the_cluster(faults, cluster, module_orchestrate):
    trials = module_orchestrate.report("undisturbed")["trials"]
    (broken,) = (t["id"] for t in trials if (t["verdict"], t["wrap"]) == ("broken", "none"))
    module_orchestrate("fix", "undisturbed", broken, "--address", cluster.address, **cluster.environment)
    assert [t["id"] for t in module_orchestrate.report("undisturbed")["trials"] if t["fix"]] == [broken]


def test_a_trial_too_large_for_the_cluster_is_refused_with_the_numbers(cluster, orchestrate):
    words = ("check", "seq2seq", "world_size=4", "data.path=" + str(orchestrate.write("a.tsv", "a\tb\n")))
    errors = orchestrate(
        *words, "pip=[six]", "--address", cluster.address, expect=2, **cluster.environment
    ).stderr
    assert "needs 4 CPUs, but the cluster's 2 nodes have 2 CPUs" in errors


def test_a_node_that_comes_within_the_wait_is_used(cluster, orchestrate):
    orchestrate.recipe()
    grid = ("precision=fp32", "train.steps=3", "resources.cpus=2", "resources.wait=600")
    command = orchestrate.start(
        "check", "model.py", *grid, "--address", cluster.address, "--out", "out", **cluster.environment
    )
    assert "Waiting up to 600 s for more nodes" in command.stderr.readline()
    node = cluster.add_node({"num-cpus": 2})
    try:
        _, errors = command.communicate(timeout=600)
    finally:
        node.kill()
    assert command.returncode == 0, errors
    assert [len(run["measured"]["losses"]) for run in stored(orchestrate.folder / "out").values()] == [3]
