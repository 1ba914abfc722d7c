"""What the driver says while it works. All of it goes through `logging`, and is shown only on request."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..redaction import hidden

_log = logging.getLogger(__name__.partition(".")[0])


def say(line: str) -> None:
    _log.info("%s", hidden(line))


def is_shown() -> bool:
    return any(isinstance(handler, _Stderr) for handler in _log.handlers)


class _Stderr(logging.Handler):
    """Looks up `sys.stderr` for each line, as the live view replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        line = self.format(record)
        if record.levelno < logging.INFO:
            line = f"[{record.relativeCreated / 1000:.2f} s, {record.module}] {line}"
        print(hidden(line), file=sys.stderr, flush=True)


@contextmanager
def progress_on_stderr(verbose: bool = False) -> Iterator[None]:
    """`verbose` adds what the machinery does."""
    handler, level, propagate = _Stderr(), _log.level, _log.propagate
    _log.addHandler(handler)
    _log.setLevel(logging.DEBUG if verbose else logging.INFO)
    _log.propagate = False
    try:
        yield
    finally:
        _log.removeHandler(handler)
        _log.setLevel(level)
        _log.propagate = propagate
