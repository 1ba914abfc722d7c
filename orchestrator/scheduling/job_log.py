"""The file on a node that a job's processes print to."""

import os
import time
from contextlib import suppress
from pathlib import Path

_TAIL = 64 * 1024  # the bytes that the driver gets
_LARGEST = 4 * 2**20
_SOONEST, _LATEST = 2.0, 60.0  # seconds between two reports


class JobLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._started = self._reported = time.monotonic()
        self._last = ""

    def tail(self) -> str:
        with suppress(OSError), self.path.open("rb") as file:
            start = file.seek(max(0, self.path.stat().st_size - _TAIL))
            tail = file.read(_TAIL)
            if start:  # half a secret would not be recognised
                tail = tail.split(maxsplit=1)[-1] if tail.strip() else tail
            return tail.decode(errors="replace")
        return ""

    def keep_small(self) -> None:
        """Cuts a large file down to its tail. The processes append, so they go on at its new end."""
        with suppress(OSError):
            if self.path.stat().st_size > _LARGEST:
                tail = self.tail()
                os.truncate(self.path, 0)
                with self.path.open("a", encoding="utf-8") as file:
                    file.write(tail)

    def news(self) -> str | None:
        """The tail, if it has changed and a report is due. They grow rarer as the job goes on."""
        now = time.monotonic()
        if now - self._reported < min(max(_SOONEST, (now - self._started) / 20), _LATEST):
            return None
        self._reported, before, self._last = now, self._last, self.tail()
        return self._last if self._last != before else None
