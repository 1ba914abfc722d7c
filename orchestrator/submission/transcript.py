"""Numbered records in a job's log, among its ordinary lines.

Each is gzipped JSON, so it has a checksum. A long one takes several lines, as Ray sends a line as one
message, of limited size.
"""

import base64
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any

Record = dict[str, Any]

MARK = "@orchestrate"
_LINE = re.compile(rf"{MARK} (\d+) (\d+)/(\d+) (\S+)")
_PIECE = 256 * 1024


def lines_of(number: int, record: Record) -> Iterator[str]:
    packed = base64.b64encode(gzip.compress(json.dumps([number, record]).encode(), 6, mtime=0)).decode()
    starts = range(0, len(packed), _PIECE)
    for part, start in enumerate(starts, 1):
        yield f"{MARK} {number} {part}/{len(starts)} {packed[start : start + _PIECE]}\n"


class Reader:
    """Takes a log in chunks of any size, and holds no more than one record of it."""

    def __init__(self) -> None:
        self._numbers: set[int] = set()
        self._lines_given = 0
        self.rewind()

    def rewind(self) -> None:
        """The log is about to come again from its start. Nothing is given twice."""
        self._unfinished, self._lines_seen = "", 0
        self._pieces: list[str] = []

    @property
    def has_gaps(self) -> bool:
        return len(self._numbers) != max(self._numbers, default=-1) + 1

    def read(self, chunk: str) -> Iterator[Record | str]:
        """Whole records, and ordinary lines. A damaged record is left out, and shows as a gap."""
        *lines, self._unfinished = (self._unfinished + chunk).split("\n")
        for line in lines:
            if MARK in line:
                yield from self._record(line)
                continue
            self._lines_seen += 1
            if self._lines_seen > self._lines_given:
                self._lines_given += 1
                yield line

    def _record(self, line: str) -> Iterator[Record]:
        match = _LINE.search(line)
        if match is None:
            return
        self._pieces = [*(self._pieces if match[2] != "1" else ()), match[4]]
        if match[2] != match[3]:
            return
        try:
            number, record = json.loads(gzip.decompress(base64.b64decode("".join(self._pieces))))
        except (ValueError, OSError, EOFError, zlib.error):
            return
        if number not in self._numbers:
            self._numbers.add(number)
            yield record
