import shutil
import subprocess
from pathlib import Path

import pytest

from tests.orchestrator.cluster.faults import stored

# The bf16 trial fills the disk, once the other two have been stored.
_FILLS_THE_DISK = """
import glob, os, time
healthy = loss

def loss(model, batch):
    if torch.is_autocast_enabled("cpu") and not os.path.exists("was full"):
        while len(glob.glob(DISK + "/out/trials/*.json")) < 2:
            time.sleep(0.05)
        os.system(f"touch 'was full'; cat /dev/zero > {DISK}/ballast")
    return healthy(model, batch)
"""
_GRID = """
sweep:
  recipe: [model.py]
  precision: [fp32, bf16-mixed]
  seed: [0, 1]
  exclude: [{precision: bf16-mixed, seed: 0}]
train: {steps: 5}
"""


@pytest.fixture
def small_disk(tmp_path):
    """A tmpfs in a mount namespace of its own, which ends with its process."""
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=4m tmpfs "$0" && echo ready && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path / "disk"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("no mount namespace can be made here")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}/disk")


@pytest.mark.skipif(not shutil.which("unshare"), reason="needs Linux")
def test_a_full_disk_or_a_damaged_file_costs_only_that_trial(orchestrate, small_disk):
    out = small_disk / "out"
    orchestrate.recipe(changes=f"DISK = {str(small_disk)!r}\n{_FILLS_THE_DISK}")
    orchestrate.write("grid.yaml", _GRID)
    errors = orchestrate("sweep", "grid.yaml", "--out", out, expect=1).stderr
    assert "No space left on device" in errors and "Traceback" not in errors
    (kept, kept_run), (damaged, damaged_run) = stored(out).items()
    (small_disk / "ballast").unlink()
    (out / damaged).write_bytes((out / damaged).read_bytes()[:200])
    assert "1 already done" in orchestrate("sweep", "grid.yaml", "--out", out).stderr
    assert [trial["verdict"] for trial in orchestrate.report(out)["trials"]] == ["stable"] * 3
    assert stored(out)[kept] == kept_run
    assert stored(out)[damaged]["measured"]["losses"] == damaged_run["measured"]["losses"]
