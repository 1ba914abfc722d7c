"""A real Ray cluster on this machine: loopback, free ports, private folders, and no reports to anyone.

With several nodes, Ray listens on every interface whatever their addresses, so each cluster has a new token.
"""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import requests

_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_AUTH_MODE": "token",
    "OMP_NUM_THREADS": "1",
}
_NODE_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # 0 allows one node only, so each is given its address
    "RAY_enable_metrics_collection": "false",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_health_check_initial_delay_ms": "1000",  # a dead node is noticed in 3 s, and not in 20
    "RAY_health_check_period_ms": "500",
    "RAY_raylet_start_wait_time_s": "60",  # on a busy machine
    "SPT_NOENV": "1",  # or Ray's workers overwrite the environment that marks them
}
_MARK = "ORCHESTRATE_TEST_NODE"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return found


def marked(name, value):
    """Every live process with this in its environment, whoever its parent now is."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(name) == value:
                found.append(process)
    return found


def title(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def parent_of(process):
    with suppress(psutil.Error):
        return process.ppid()
    return None


def kill(processes):
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


class Node:
    """One `ray start --block`. `prefix` is a command to start it under, such as `ip netns exec`."""

    def __init__(self, folder, environment, options, ip, prefix=(), python=sys.executable, settings=None):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        # Unless this file is in its home, Ray asks cloud metadata addresses which cloud it is on.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        own = dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR", _MARK), str(folder))
        own |= {name: str(free_port()) for name in ("DASHBOARD_METRIC_PORT", "AUTOSCALER_METRIC_PORT")}
        own["PATH"] = os.pathsep.join([str(Path(python).parent), os.environ["PATH"]])
        options = {
            "node-ip-address": ip,
            "num-cpus": 1,
            "object-store-memory": 200 * 2**20,
            "min-worker-port": 0,
            "max-worker-port": 0,
            "dashboard-agent-listen-port": free_port(),
            "include-log-monitor": "false",
        } | options
        flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
        with (folder / "start.log").open("w") as log:
            self._process = subprocess.Popen(
                [*prefix, python, "-m", "ray.scripts.scripts", "start", "--block", *flags],
                cwd=folder,
                env=os.environ | environment | _NODE_SETTINGS | own | (settings or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def comes_up(self):
        """On a busy machine, a raylet may give up on its agent, after 15 s that no setting changes."""

        def printed(pattern, words):
            return any(words in log.read_text(errors="replace") for log in self.folder.glob(pattern))

        while self._process.poll() is None and not printed("*/session_2*/logs/raylet.err", "Check failed"):
            if printed("start.log", "Ray runtime started"):
                return True
            time.sleep(0.1)
        return False

    def processes(self):
        return marked(_MARK, str(self.folder))

    def kill(self):
        """All at once, as when a machine loses power."""
        while processes := self.processes():
            kill(processes)
        self._process.wait()


class Cluster:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # short, as sockets go below it
        self.environment = _SETTINGS | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}  # for clients too
        self.nodes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start_head(self, options=None, ip="127.0.0.2", **placement):
        port, dashboard = free_port(), free_port()
        self.address, self.url = f"{ip}:{port}", f"http://{ip}:{dashboard}"
        head = {
            "head": True,
            "port": port,
            "dashboard-host": ip,
            "dashboard-port": dashboard,
            "ray-client-server-port": free_port(),
            "temp-dir": self.folder / "0" / "r",
        }
        return self._start(head | (options or {}), ip=ip, **placement)

    def add_node(self, options=None, ip=None, **placement):
        ip = ip or f"127.0.0.{len(self.nodes) + 2}"  # Ray would swap 127.0.0.1 for the outward address
        return self._start({"address": self.address} | (options or {}), ip=ip, **placement)

    def _start(self, options, **placement):
        folder = self.folder / str(len(self.nodes))
        for _ in range(5):
            shutil.rmtree(folder, ignore_errors=True)
            self.nodes.append(Node(folder, self.environment, options, **placement))
            if self.nodes[-1].comes_up():
                return self.nodes[-1]
            self.nodes.pop().kill()
        raise AssertionError((folder / "start.log").read_text())

    def ask(self, path, method="GET", **options):
        """The Jobs API, with no code of ours in between."""
        headers = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        answer = requests.request(method, f"{self.url}/api/{path}", headers=headers, timeout=120, **options)
        answer.raise_for_status()
        return answer.json()

    def processes(self):
        return [process for node in self.nodes for process in node.processes()]

    def leftovers(self):
        """What a sweep starts on the nodes: its driver, actors, supervisors, fork servers and trials."""
        signs = ("orchestrator.", "ray::Host", "ray::run_share")
        return [process for process in self.processes() if any(sign in title(process) for sign in signs)]
