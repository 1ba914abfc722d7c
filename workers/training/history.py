"""A long run's measurements, in one file beside its checkpoints, to which each adds only what is new."""

import io
import os
import struct
import zlib
from pathlib import Path
from typing import Any

import torch

Mark = tuple[int, int]  # how many bytes of the file belong to a checkpoint, and their checksum
_LENGTH = struct.Struct("<Q")


class HistoryFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.continue_from((0, 0), None)

    def continue_from(self, mark: Mark, progress: Any) -> None:
        """`progress` is what the file holds up to `mark`. The next `add` writes over the rest."""
        self._mark, self._progress = mark, progress

    def add(self, progress: Any) -> Mark:
        """Keeps `progress`, which must not change afterwards."""
        content = io.BytesIO()
        torch.save(_change(self._progress, progress), content)
        record = _LENGTH.pack(len(content.getvalue())) + content.getvalue()
        size, checksum = self._mark
        with self._path.open("ab") as file:
            file.truncate(size)
            file.write(record)
            file.flush()
            os.fsync(file.fileno())
        self.continue_from((size + len(record), zlib.crc32(record, checksum)), progress)
        return self._mark

    def read(self, mark: Mark) -> Any:
        """What `add` was given when it returned `mark`. Raises ValueError if the file has changed since."""
        size, checksum = mark
        content = self._path.read_bytes()[:size]
        if zlib.crc32(content) != checksum:
            raise ValueError(f"{self._path} does not belong to the checkpoint")
        progress, records = None, io.BytesIO(content)
        while header := records.read(_LENGTH.size):
            record = records.read(*_LENGTH.unpack(header))
            progress = _changed(progress, torch.load(io.BytesIO(record), weights_only=True))
        return progress


def _change(old: Any, new: Any) -> tuple[str, Any]:
    if isinstance(old, dict) and isinstance(new, dict):
        return "keys", {key: _change(old.get(key), value) for key, value in new.items()}
    if isinstance(old, list) and isinstance(new, list) and repr(new[: len(old)]) == repr(old):  # NaN too
        return "append", new[len(old) :]
    return "set", new


def _changed(old: Any, change: tuple[str, Any]) -> Any:
    kind, value = change
    if kind == "keys":
        return {key: _changed(old.get(key), inner) for key, inner in value.items()}
    if kind == "append":
        old.extend(value)
        return old
    return value
