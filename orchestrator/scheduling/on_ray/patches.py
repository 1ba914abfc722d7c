"""What `ray.init` and `ray.shutdown` do unasked, and have no switch for."""

import logging
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ... import temporary

# Each is a Python process that takes a second or two to start, and a private Ray has no use for any:
# the autoscaler, the forwarding of workers' logs, and the dashboard's head, which runs even when it is off.
_UNUSED_SERVICES = ("start_monitor", "start_log_monitor", "start_api_server")
# Nor for the raylet's two agents, which serve the dashboard and runtime environments. -1 is Ray's "no port".
_HERE = Path(__file__).parent
_IDLE_AGENT = subprocess.list2cmdline([sys.executable, "-I", "-S", str(_HERE / "idle_agent.py")])
_WITHOUT_AGENTS = [
    f"--dashboard_agent_command={_IDLE_AGENT}",
    f"--runtime_env_agent_command={_IDLE_AGENT}",
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
    "--dashboard_agent_listen_port=-1",
    "--runtime_env_agent_port=-1",
]
_LEAN_RELEASES = ("2.61.",)  # those that were tried. Another starts as it likes, which is a second slower


@contextmanager
def without_unused_services() -> Iterator[None]:
    """Should a later Ray rename them, they start again, and nothing else changes."""
    from ray._private import utils
    from ray._private.node import Node

    with ExitStack() as patches:
        # As if the dashboard's libraries were missing. The node's agent then loads none, and opens no port.
        if hasattr(utils, "get_dashboard_dependency_error"):
            missing = ImportError("not needed")
            patches.enter_context(
                temporary.attribute(utils, "get_dashboard_dependency_error", lambda: missing)
            )
        for name in _UNUSED_SERVICES:
            if name in vars(Node):
                patches.enter_context(temporary.attribute(Node, name, lambda *args, **kwargs: None))
        yield


@contextmanager
def with_a_lean_raylet() -> Iterator[None]:
    """With no agents, nor serializers for pyarrow, pydantic and starlette, which are slow to import."""
    import ray

    if not ray.__version__.startswith(_LEAN_RELEASES):
        yield
        return
    from ray._private import services, worker
    from ray.util import serialization_addons

    start = services.start_ray_process
    script = Path(services.__file__).with_name("workers") / "default_worker.py"
    own, ours = (subprocess.list2cmdline(words) for words in ([script], [_HERE / "lean_worker.py", script]))

    def start_lean(command: list[str], *args: Any, **kwargs: Any) -> Any:
        if Path(command[0]).name == "raylet":  # which takes the last of two flags
            command = [*(word.replace(own, ours) for word in command), *_WITHOUT_AGENTS]
        return start(command, *args, **kwargs)

    with (
        temporary.attribute(services, "start_ray_process", start_lean),
        temporary.attribute(serialization_addons, "apply", lambda context: None),
    ):
        yield
        worker.global_worker.get_serialization_context()  # which lasts as long as this Ray


@contextmanager
def keeping_signal_handlers() -> Iterator[None]:
    """`ray.init` makes SIGTERM exit with code 15, and not as an interruption."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is not handler:  # which only the main thread can have done
            signal.signal(signal.SIGTERM, handler)


def shut_down(kill_processes: Callable[[], None]) -> None:
    """Disconnects from a private Ray, and then kills it, as its orderly end takes over a second.

    The order matters: a driver that is still connected exits on the spot when it loses its raylet.
    """
    import ray
    from ray._private.node import Node

    try:
        with temporary.attribute(Node, "kill_all_processes", lambda *args, **kwargs: kill_processes()):
            ray.shutdown()
    except Exception:  # the results are in, and nothing here may cost them
        logging.getLogger(__name__).debug("Ray did not shut down cleanly", exc_info=True)
    finally:
        kill_processes()
