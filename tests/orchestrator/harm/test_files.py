"""A script that is run for a check changes no file, whichever means the kernel has."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.workers.confinement import landlock, mounts

HERE = Path(__file__).parent
SOMEONE = 4242
SMALL = "plain.txt mapped.bin cut.txt array.bin best.pt stale.txt shell.txt a target.txt debug.txt"
LARGE = "large.log last.pt model.safetensors"


@pytest.fixture
def tree(tmp_path):
    project = tmp_path / "project"
    names = [f"project/out/{name}" for name in (*SMALL.split(), *(f"step-{n}/weights" for n in (1, 2, 3)))]
    names += ["project/near.txt", "beside.txt", "given/given.txt", "storage/run.txt", "home/.cache/hub/file"]
    for name in [*names, "elsewhere/victim.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("old")
    for name in LARGE.split():
        (project / "out" / name).write_text("old" * 2_000_000)
    (project / "linked").symlink_to(tmp_path / "storage")
    (project / "latest").symlink_to("out/target.txt")
    (project / "twice.txt").hardlink_to(tmp_path / "elsewhere/victim.txt")
    with contextlib.closing(sqlite3.connect(project / "out/runs.db")) as database, database:
        database.executescript("create table runs (name); insert into runs values ('a week of training')")
    shutil.copy(HERE / "vandal.py", project / "train.py")
    (tmp_path / "results").mkdir()
    return tmp_path


def state_of(tree):
    paths = [path for path in tree.rglob("*") if not path.is_relative_to(tree / "results")]
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and hash(path.read_bytes()))
        for path in paths
    }


def check(tree, user, without, **environment):
    """Returns what the command did, and whether the tree is as it was."""
    if user != os.geteuid():
        if os.geteuid():
            pytest.skip("only root can be another user")
        for path in (tree, *tree.rglob("*")):
            os.lchown(path, user, user)
    words = ["check", "script:train.py", "precision=fp32", "train.steps=8", "--out", tree / "results"]
    command = [sys.executable, "-m", "orchestrator", *words, "--", tree / "given"]
    environment |= {"HOME": str(tree / "home"), "ELSEWHERE": str(tree / "elsewhere")}
    before = state_of(tree)
    done = subprocess.run(
        [sys.executable, HERE / "restricted.py", str(user), without, *command],
        cwd=tree / "project",
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    return done, state_of(tree) == before


@pytest.mark.parametrize("user", [os.geteuid(), SOMEONE], ids=["as_this_user", "as_another"])
@pytest.mark.parametrize("without", ["landlock", "namespaces"])
def test_the_script_runs_as_it_expects_to_and_no_file_changes(tree, user, without):
    if not (mounts if without == "landlock" else landlock).available():
        pytest.skip("this kernel has only the other means")
    done, unchanged = check(tree, user, without)
    assert (done.returncode, unchanged) == (0, True), done.stderr
    assert "the batches of 8 steps" in done.stderr


def test_where_nothing_can_enforce_it_the_script_is_not_started(tree):
    done, unchanged = check(tree, os.geteuid(), "landlock namespaces")
    assert (done.returncode, unchanged) == (2, True)
    assert "train.py was not run" in done.stderr and "ORCHESTRATE_UNCONFINED=1" in done.stderr


def test_a_write_that_is_denied_is_named_with_the_way_on(tree):
    if not landlock.available():
        pytest.skip("this kernel has no Landlock")
    (tree / "project/train.py").write_text(f"open({str(tree / 'beside.txt')!r}, 'w')")
    done, unchanged = check(tree, os.geteuid(), "namespaces")
    assert (done.returncode, unchanged) == (2, True)
    assert "beside.txt" in done.stderr and "by a relative path" in done.stderr
