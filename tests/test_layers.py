import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# Each part imports only from the rows below its own.
ROWS = [
    ["__main__"],
    ["cli"],
    ["commands"],
    ["api"],
    ["fixing", "submission", "watching"],
    ["running"],
    ["tracking", "scheduling"],
    ["reports", "config"],
    ["judging"],
    ["store"],
    ["definitions"],
    ["workers.__main__", "workers.fork_server"],
    ["workers.jobs"],
    ["workers.attach"],
    ["workers.cost"],
    ["workers.training", "workers.probes"],
    ["workers.watch"],
    ["workers.wrapping", "workers.diagnosis"],
    ["workers.precision", "workers.emulation"],
    ["workers.runtime", "workers.confinement", "recipes"],
    ["workers.tap"],
    ["workers.schema"],
    ["errors", "temporary"],
    ["redaction"],
]
DEPTH = {part: depth for depth, row in enumerate(ROWS) for part in row}
TRAINER = {"workers.training", "workers.wrapping", "recipes"}
WATCHER = {"workers.probes", "workers.watch", "workers.diagnosis"}
# The only part that may import each library.
HOMES = {"ray": "scheduling.on_ray", "hydra": "config", "omegaconf": "config", "wandb": "tracking"}


def part_of(module):
    inside = f"{module}.".removeprefix("orchestrator.")
    return next((part for part in DEPTH if inside.startswith(f"{part}.")), None)


def modules():
    for folder in ("orchestrator", "workers", "recipes"):
        for file in (ROOT / folder).rglob("*.py"):
            parts = file.relative_to(ROOT).with_suffix("").parts
            yield ".".join(parts if folder == "orchestrator" else ("orchestrator", *parts)), file


@pytest.fixture(scope="module")
def imports():
    """Pairs of a module of ours and a name that it imports, inside a function too."""
    found = []
    for module, file in modules():
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                found += [(module, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                found += [(module, f"{source}.{alias.name}") for alias in node.names]
    return found


@pytest.fixture(scope="module")
def crossings(imports):
    ours = [(part_of(module), part_of(name), module) for module, name in imports if name.startswith("orch")]
    found = {(user, used, module) for user, used, module in ours if user and used and user != used}
    assert len(found) > 200
    return found


def test_every_module_has_its_row():
    unplaced = {module for module, _ in modules() if not part_of(module) and ".templates." not in module}
    assert unplaced == {"orchestrator.__init__", "orchestrator.workers.__init__"}


def test_imports_point_downward(crossings):
    assert [(module, used) for user, used, module in crossings if DEPTH[used] <= DEPTH[user]] == []


def test_the_trainer_and_the_watcher_know_nothing_of_each_other(crossings):
    between = [
        module for user, used, module in crossings if {user, used} & TRAINER and {user, used} & WATCHER
    ]
    assert between == []


def test_recipes_know_nothing_of_the_workers(crossings):
    assert {used for user, used, _ in crossings if user == "recipes"} == {"errors"}


def test_each_of_the_drivers_libraries_has_one_home(imports):
    for module, name in imports:
        if home := HOMES.get(name.partition(".")[0]):
            assert module.startswith(f"orchestrator.{home}."), (module, name)


def test_no_source_file_imports_mock(imports):
    assert [module for module, name in imports if name.startswith(("unittest", "mock"))] == []


def test_only_the_tap_makes_modes_of_torch(imports):
    users = {module for module, name in imports if name.endswith(("TorchFunctionMode", "TorchDispatchMode"))}
    assert users == {"orchestrator.workers.tap.ops"}


def test_the_driver_starts_without_the_slow_libraries():
    commands = [file.stem for file in (ROOT / "orchestrator/commands").glob("*.py")]
    schema = [file.stem for file in (ROOT / "workers/schema").glob("*.py")]
    code = [f"import orchestrator.commands.{name}" for name in commands]
    code += [f"import orchestrator.workers.schema.{name}" for name in schema]
    command = [sys.executable, "-c", "; ".join([*code, "import sys; print(*sys.modules)"])]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert not {"torch", "ray", "wandb", "transformers", "numpy"} & set(loaded.split())
