"""Keeps what is slow to prepare on disk, because every trial is a fresh process."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def cached(kind: str, key: object, make: Callable[[], bytes]) -> bytes:
    """`make()`, once for each `repr(key)`. A damaged entry or an unwritable cache only costs time."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "orchestrate"
    path = root / f"{kind}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"
    with suppress(OSError):
        checksum, _, content = path.read_bytes().partition(b"\n")
        if checksum == _checksum(content):
            return content
    content = make()
    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(_checksum(content) + b"\n" + content)
        partial.replace(path)
    return content


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
