"""What `ray.init` does unasked, and has no switch for."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

# Each is a Python process that takes a second or two to start, and a private Ray has no use for any:
# the autoscaler, the forwarding of workers' logs, and the dashboard's head, which runs even when it is off.
_UNUSED_SERVICES = ("start_monitor", "start_log_monitor", "start_api_server")


@contextmanager
def without_unused_services() -> Iterator[None]:
    """Should a later Ray rename them, they start again, and nothing else changes."""
    from ray._private.node import Node

    with ExitStack() as patches:
        for name in _UNUSED_SERVICES:
            if hasattr(Node, name):
                patches.enter_context(patch.object(Node, name, lambda *args, **kwargs: None))
        yield


@contextmanager
def keeping_signal_handlers() -> Iterator[None]:
    """`ray.init` makes SIGTERM exit with code 15, and not as an interruption."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
