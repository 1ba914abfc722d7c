"""What `export` says and prints, for trials that need not be run."""

import ast
import io
import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import replace

import pytest

from orchestrator.cli import main
from orchestrator.definitions import Fix, Gpu
from orchestrator.store import Store
from orchestrator.workers.schema.spec import Wrap

STACKS = ("torch", "accelerate", "trainer", "lightning")


def exported(*words):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO())) as out:
        code = main(["export", *map(str, words)])
    out.seek(0)
    return code, out.read()


def sharded(made_up, ranks, **options):
    trial = made_up.add("bf16-true")
    spec = replace(trial.spec, wrap=Wrap(shard="fsdp", checkpoint=1), world_size=ranks)
    made_up.trials[-1] = replace(trial, spec=spec)
    made_up.results(**options)
    return lambda stack: exported(made_up.folder, trial.id, "--to", stack)[1]


def launched(text):
    (line,) = (line for line in text.splitlines() if line.startswith("# Start it"))
    command = line.partition("with: ")[2].replace("$NODE_RANK", "0").replace("$FIRST_NODE", "127.0.0.1")
    return [*shlex.split(command), "train.py"]


@pytest.mark.parametrize(
    ("ranks", "per_node", "nodes"), [(8, None, 1), (16, None, 2), (12, None, 2), (64, None, 8), (16, 4, 4)]
)
def test_ranks_are_spread_over_as_many_nodes_as_they_need(made_up, ranks, per_node, nodes):
    from accelerate.commands.launch import launch_command_parser
    from torch.distributed.run import parse_args

    text_for = sharded(made_up, ranks, gpu=per_node and Gpu("own", 1, {"fp32": 1}, 1, per_node=per_node))
    for stack in ("torch", "trainer"):
        given = parse_args(launched(text_for(stack))[1:])
        assert (given.nnodes.split(":")[0], given.nproc_per_node) == (str(nodes), str(ranks // nodes))
    given = launch_command_parser().parse_args(launched(text_for("accelerate"))[2:])
    assert (given.num_machines or 1, given.num_processes) == (nodes, ranks)  # which counts those of all nodes
    given = {
        node.arg: node.value
        for node in ast.walk(ast.parse(text_for("lightning")))
        if isinstance(node, ast.keyword)
    }
    assert given["devices"].value == ranks // nodes
    assert given.get("num_nodes", ast.Constant(1)).value == nodes


@pytest.mark.parametrize("stack", STACKS)
def test_without_a_fix_the_code_imports_nothing_of_ours(made_up, stack):
    nodes = list(ast.walk(ast.parse(sharded(made_up, 2)(stack))))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += ["." * node.level + node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    libraries = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
    assert "torch" in libraries and libraries <= {"torch", "accelerate", "transformers", "lightning"}


def test_a_fix_is_exported_with_the_repairs_that_the_trial_needed(made_up):
    made_up.add("fp32")
    broken, store = made_up.add("fp16-mixed", losses=(5.0, float("nan"))), Store(made_up.folder)
    measured = store.measurements(broken.id)
    measured.warn("FSDP refuses a scalar parameter.")
    store.save(broken, measured)
    store.save_fix(broken.id, Fix(["block.wo"], ["fp32_modules=[block.wo]"], verified=True))
    made_up.results()
    code, text = exported(made_up.folder, broken.id, "--to", "torch")
    assert code == 0 and "# Warning: FSDP refuses a scalar" in text
    assert "apply_plan(model, {'precision': 'fp16-mixed', 'fp32_modules': ['block.wo']})" in text


def test_without_a_trial_the_recommended_one_is_exported_and_a_broken_one_is_flagged(made_up):
    made_up.add("fp32", recipe="m\nimport os")
    lean = made_up.add("bf16-mixed", peak=10, recipe="m\nimport os")
    broken = made_up.add("fp16-mixed", losses=(5.0, float("nan")), recipe="m\nimport os")
    made_up.results()
    code, text = exported(made_up.folder, "--to", "accelerate")
    assert code == 0 and lean.id in text and 'mixed_precision="bf16"' in text and "\nimport os" not in text
    code, text = exported(made_up.folder, broken.id, "--to", "accelerate")
    assert code == 3 and "is broken, and has no fix" in text
