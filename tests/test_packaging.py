import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import orchestrator
from orchestrator.recipes.catalog import BUILT_IN
from orchestrator.recipes.extras import EXTRAS

ROOT = Path(__file__).parent.parent
FOLDERS = ("orchestrator", "workers", "recipes", "conf")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OPTIONAL = PROJECT["optional-dependencies"]
# Imported only on demand, which the sweep without the extras confirms.
LOADED_ON_DEMAND = {"recipes/data/files/arrow.py", "orchestrator/tracking/to_tensorboard.py"}
BY_NAME = re.compile(
    rf"\b(pip[3x]?|uv|poetry)\b[^\n&;|`]*?\b(install|add)\s([^\n&;|`#]*\s)?['\"]?{PROJECT['name']}(?![\w/-]|\.\w)",
    re.IGNORECASE,
)


def declared(requirements):
    return {canonicalize_name(Requirement(line).name) for line in requirements}


def libraries_imported(statements):
    """The top-level names that these statements import from outside the project and the standard library."""
    modules = set()
    for statement in statements:
        if isinstance(statement, ast.Import):
            modules |= {alias.name for alias in statement.names}
        elif isinstance(statement, ast.ImportFrom) and not statement.level:
            modules.add(statement.module)
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"orchestrator"}


def test_every_library_that_we_import_is_declared():
    """A library of an extra may be imported only on demand, and so not by a module's own statements."""
    required = declared(PROJECT["dependencies"])
    optional = declared(line for extra in EXTRAS for line in OPTIONAL[extra])
    providers = packages_distributions()
    undeclared = set()
    for file in (file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")):
        tree = ast.parse(file.read_text(encoding="utf-8"))
        at_once = set() if str(file.relative_to(ROOT)) in LOADED_ON_DEMAND else libraries_imported(tree.body)
        for library in libraries_imported(ast.walk(tree)):
            allowed = required if library in at_once else required | optional
            if not allowed & set(map(canonicalize_name, providers.get(library, [library]))):
                undeclared.add(f"{file.relative_to(ROOT)} imports {library}")
    assert undeclared == set()


def test_each_extra_holds_what_its_error_promises_and_dev_holds_them_all():
    assert OPTIONAL.keys() - {"dev", "bench"} == EXTRAS.keys()
    providers = packages_distributions()
    for extra, libraries in EXTRAS.items():
        assert all(declared(OPTIONAL[extra]) & declared(providers[library]) for library in libraries)
        assert not declared(OPTIONAL[extra]) & declared(PROJECT["dependencies"])
        assert set(OPTIONAL[extra]) <= set(OPTIONAL["dev"])
    assert PROJECT["name"] not in declared(line for lines in OPTIONAL.values() for line in lines)


@pytest.mark.slow
def test_every_built_in_recipe_trains_without_the_extras(orchestrate):
    blocked = [library for libraries in EXTRAS.values() for library in libraries]
    orchestrate.write("plain/sitecustomize.py", f"import sys; sys.modules.update(dict.fromkeys({blocked}))")
    plain = {"PYTHONPATH": f"{orchestrate.folder / 'plain'}:{ROOT}"}
    sweep = ("sweep", "conf/amp.yaml", "precision=fp32", "train.steps=2", "--address", "none")
    done = orchestrate(*sweep, f"recipe={','.join(BUILT_IN)}", **plain)
    assert all(re.search(rf"^{name} +stable \(2\)", done.stdout, re.MULTILINE) for name in BUILT_IN)


@pytest.mark.parametrize(
    ("arguments", "is_by_name"),
    [
        ("{}", True),
        ("-U '{}[lora]'", True),
        ("torch {}==1.0", True),
        (". && {} sweep conf/amp.yaml", False),
        ("./{}", False),
        ("'.[lora]'", False),
    ],
)
def test_an_install_by_name_is_told_from_one_by_path(arguments, is_by_name):
    assert bool(BY_NAME.search("pip install " + arguments.format(PROJECT["name"]))) == is_by_name


def test_no_file_says_to_install_the_project_by_name():
    """On PyPI that name is somebody else's package."""
    listed = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True)
    if listed.returncode:
        pytest.skip("this is not a git checkout")
    files = [ROOT / name for name in listed.stdout.split("\0") if (ROOT / name).is_file()]
    assert ROOT / "README.md" in files
    assert [file for file in files if BY_NAME.search(file.read_text("utf-8", errors="replace"))] == []


def test_the_wheel_holds_every_source_file_under_one_name_and_runs_among_clashing_names(orchestrate):
    source, site = orchestrate.folder / "source", orchestrate.folder / "site"
    for folder in FOLDERS:
        shutil.copytree(
            ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    expected = {
        str(Path("orchestrator", file.relative_to(source / folder if folder == "orchestrator" else source)))
        for folder in FOLDERS
        for file in (source / folder).rglob("*")
        if file.is_file()
    }
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    (built,) = source.glob(f"dist/orchestrate-{orchestrator.__version__}-*.whl")
    with zipfile.ZipFile(built) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(site)

    for name in ("workers.py", "recipes/__init__.py"):
        orchestrate.write(name, "raise SystemExit('the wrong module')")
    (site / "orchestrator/conf/amp.yaml").write_text("sweep: {recipe: [clip], seed: [41]}")
    done = orchestrate("sweep", "conf/amp.yaml", "train.steps=2", PYTHONPATH=str(site))
    assert "clip fp32 seed=41" in done.stderr and "stable (2)" in done.stdout
