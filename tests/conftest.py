import json
import os
import subprocess
import sys
import textwrap
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"

# Nothing in the tests may leave loopback, but for the download of a pretrained model.
os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    OMP_NUM_THREADS="1",
)
os.environ.pop("RAY_ADDRESS", None)

REGRESSION = """
import torch
from torch import nn

def build():
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1))

def batches():
    while True:
        x = torch.randn(16, 8)
        yield x, x.sum(1, keepdim=True)

def loss(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])
"""


class Shell:
    """Runs `orchestrate` in a folder, as a user would, and can find every process that came of it."""

    def __init__(self, folder):
        self.folder = folder
        self.mark = uuid.uuid4().hex
        self.environment = os.environ | {"ORCHESTRATE_TEST_MARK": self.mark, "SPT_NOENV": "1"}

    def start(self, *words, **environment):
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "orchestrator", *map(str, words)],
            cwd=self.folder,
            env=self.environment | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __call__(self, *words, expect=0, **environment):
        process = self.start(*words, **environment)
        out, err = process.communicate(timeout=900)
        assert process.returncode == expect, f"exit {process.returncode}\n{out}\n{err}"
        return subprocess.CompletedProcess(words, process.returncode, out, err)

    def report(self, folder):
        return json.loads(self("report", folder, "--format", "json").stdout, parse_constant=pytest.fail)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def recipe(self, name="model.py", changes=""):
        """A small healthy recipe. A function defined in `changes` replaces its own."""
        return self.write(name, REGRESSION + textwrap.dedent(changes))

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("ORCHESTRATE_TEST_MARK") == self.mark:
                    found.append(process)
        return found

    def wait_until(self, condition, seconds=180):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "waited in vain"
            time.sleep(0.05)

    def close(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()


@pytest.fixture
def orchestrate(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    shell.close()


@pytest.fixture(scope="module")
def module_orchestrate(tmp_path_factory):
    """For a sweep that several tests look at."""
    shell = Shell(tmp_path_factory.mktemp("shell"))
    yield shell
    shell.close()


@pytest.fixture(scope="session")
def cases():
    if not (SHARED / "cases").is_dir():
        pytest.skip("the models with known answers are not here")
    return SHARED / "cases"
