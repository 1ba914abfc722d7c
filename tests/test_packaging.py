import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDERS = ("orchestrator", "workers", "recipes", "conf")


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
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(site)

    for name in ("workers.py", "recipes/__init__.py"):
        orchestrate.write(name, "raise SystemExit('the wrong module')")
    (site / "orchestrator/conf/amp.yaml").write_text("sweep: {recipe: [clip], seed: [41]}")
    done = orchestrate("sweep", "conf/amp.yaml", "train.steps=2", PYTHONPATH=str(site))
    assert "clip fp32 seed=41" in done.stderr and "stable (2)" in done.stdout
