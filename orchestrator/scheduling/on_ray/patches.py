"""What `ray.init` and `ray.shutdown` do unasked, and have no switch for."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from ... import temporary

# Each is a Python process that takes a second or two to start, and a private Ray has no use for any:
# the autoscaler, the forwarding of workers' logs, and the dashboard's head, which runs even when it is off.
_UNUSED_SERVICES = ("start_monitor", "start_log_monitor", "start_api_server")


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
