"""A checked script on nodes that each have a folder of their own."""

import pytest

SCRIPT = """
    import torch
    torch.seed()
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    """


@pytest.mark.slow
def test_every_node_trains_on_the_one_run_of_the_script(cluster, orchestrate):
    orchestrate.write("train.py", SCRIPT)
    grid = ["precision=fp32", "wrap=none,ddp", "train.steps=3", "device=cpu", "--out", "out"]
    said = orchestrate(
        "check", "script:train.py", *grid, "--address", cluster.address, **cluster.environment
    ).stderr
    alone, across_nodes = orchestrate.report("out")["trials"]
    assert across_nodes["losses"] == pytest.approx(alone["losses"], rel=1e-5) and "files: train.py" in said
