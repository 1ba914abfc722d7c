"""What a terminal shows while a command is busy."""

import os
import pty
import select
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

# Each part waits until the terminal has shown what it is doing.
SLOW_IN_EVERY_PART = """
import os, sys, time, urllib.request

def wait_for(word):
    while not os.path.exists(word):
        time.sleep(0.02)

def is_called_by(function):
    frame = sys._getframe()
    while frame and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame is not None

wait_for("importing")

def build():
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(os.environ["WEIGHTS"]).read()
    wait_for("building")
    return nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 1))

def loss(model, batch):
    if is_called_by("modules_that_cure"):
        wait_for("searching")
    elif is_called_by("loud_fault"):
        wait_for("replaying")
    return nn.functional.mse_loss(model[1](model[0](batch[0] * 1e6).float() / 1e6).float(), batch[1])
"""


@pytest.fixture
def weights(orchestrate):
    class Slow(BaseHTTPRequestHandler):
        def do_GET(self):
            orchestrate.wait_until((orchestrate.folder / "downloading").exists)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Slow) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def shown_on_a_terminal(orchestrate, words, awaited, **environment):
    """Lets each awaited activity end once it has been shown."""
    screen, terminal = pty.openpty()
    command = subprocess.Popen(
        [sys.executable, "-P", "-m", "orchestrator", *words],
        cwd=orchestrate.folder,
        env=orchestrate.environment | {"TERM": "xterm", "COLUMNS": "200"} | environment,
        stdout=subprocess.DEVNULL,
        stderr=terminal,
    )
    shown = bytearray()

    def is_over():
        while select.select([screen], [], [], 0)[0]:
            shown.extend(os.read(screen, 1 << 16))
        for line in awaited:
            if line.encode() in shown:
                (orchestrate.folder / line.partition(": ")[2].split()[0]).touch()
        return command.poll() is not None

    try:
        orchestrate.wait_until(is_over)
    finally:
        os.close(screen)
        os.close(terminal)
    return shown.decode()


@pytest.mark.slow
def test_it_says_when_it_imports_downloads_builds_replays_and_searches(orchestrate, weights):
    orchestrate.recipe(changes=SLOW_IN_EVERY_PART)
    activities = [": importing model", ": downloading", ": building the model", ": replaying the step"]
    words = ["check", "model.py", "precision=fp16-mixed", "train.steps=2", "--out", "out"]
    shown = shown_on_a_terminal(orchestrate, words, activities, WEIGHTS=weights)
    assert all(activity in shown for activity in activities)
    assert "A look at model.py: importing model" in shown and "fp16-mixed: replaying the step" in shown
    shown = shown_on_a_terminal(orchestrate, ["fix", "out"], [": searching"], WEIGHTS=weights)
    assert "model.py fp16-mixed: searching for the modules that cure the step" in shown


@pytest.mark.slow
def test_a_timeout_says_what_the_trial_was_doing(orchestrate):
    orchestrate.recipe(changes="def build():\n    __import__('time').sleep(600)")
    words = ("precision=fp32", "resources.timeout=15", "--out", "out")
    orchestrate("check", "model.py", *words, expect=1)
    assert orchestrate.report("out")["trials"][0]["reason"].endswith("It was building the model.")
