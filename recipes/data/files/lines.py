"""A text file of any size: its lines from the start, or blocks of them from anywhere."""

import bz2
import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, BinaryIO, NamedTuple, TextIO

from ....errors import InputError
from ... import extras
from ..shuffling import scattered
from . import formats

# Up to here a file is held in memory. Counted in text, so that the encoding has no say.
SMALL_ROWS = 50_000
SMALL_CHARACTERS = 16_000_000
BLOCK_BYTES = 1024
SNIFFED_BYTES = 4096
TAIL_BYTES = 65_536
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0e-\x1a]")


class Line(NamedTuple):
    text: str
    number: int  # counted from `offset`, since a block does not know how many lines precede it
    offset: int = 0


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    size: int
    modified: int  # so that an edited file is another key in a cache

    @classmethod
    def at(cls, path: Path, encoding: str | None) -> "TextFile":
        with _bytes_of(path) as stream:
            start = stream.read(SNIFFED_BYTES)
        try:
            encoding = codecs.lookup(encoding or json.detect_encoding(start[:4])).name
            text = start.decode(encoding, errors="replace")
        except LookupError:
            raise InputError(f'data.encoding: "{encoding}" is not an encoding.') from None
        # Text has a stray control character at most. Archives, token ids and random bytes have many.
        if len(CONTROL_CHARACTER.findall(text)) > max(2, len(text) / 100):
            raise InputError(
                f"{path} is not text: it holds binary data. Give text, or a table "
                f"({', '.join(formats.TABLES)}). Unpack an archive first."
            )
        status = path.stat()
        return cls(path, encoding, status.st_size, status.st_mtime_ns)

    @contextmanager
    def open(self, errors: str = "strict") -> Iterator[TextIO]:
        try:
            with _bytes_of(self.path) as stream:
                yield io.TextIOWrapper(stream, self.encoding, errors)
        except UnicodeError:
            raise self.undecodable() from None

    def lines(self) -> Iterator[Line]:
        with self.open() as stream:
            for number, text in enumerate(stream, 1):
                yield Line(text, number)

    @property
    def can_seek(self) -> bool:
        """Whether a newline byte marks where a line starts, which in UTF-16 it does not."""
        if self.encoding.startswith(("utf-16", "utf-32")) or formats.codec(self.path):
            return False
        with self.path.open("rb") as stream:
            return b"\n" in stream.read(1 << 20)

    def scattered_lines(self, random: Random) -> Iterator[Line]:
        """Every line once. A line belongs to the block in which it starts."""
        with self.path.open("rb") as stream:
            for block in scattered(-(-self.size // BLOCK_BYTES), random):
                stream.seek(max(block * BLOCK_BYTES - 1, 0))
                if block:
                    stream.readline(BLOCK_BYTES + 1)
                offset, number = stream.tell(), 0
                while stream.tell() < (block + 1) * BLOCK_BYTES and (raw := stream.readline()):
                    number += 1
                    try:
                        yield Line(raw.decode(self.encoding), number, offset)
                    except UnicodeError:
                        raise self.undecodable() from None

    def last_line(self) -> Line:
        """The last that holds more than delimiters, or the end of it if it is long. The file can seek."""
        with self.path.open("rb") as stream:
            stream.seek(max(self.size - TAIL_BYTES, 0))
            lines = stream.read().decode(self.encoding, errors="replace").split("\n")
        return Line(next((text for text in reversed(lines) if re.search(r"\w", text)), ""), 1)

    def place(self, line: Line) -> str:
        """`file:line`. It reads the file up to that line, so it is for errors alone."""
        before = 0
        with self.path.open("rb") as stream:
            while chunk := stream.read(min(1 << 20, line.offset - stream.tell())):
                before += chunk.count(b"\n")
        return f"{self.path}:{before + line.number}"

    def undecodable(self) -> InputError:
        with self.open(errors="replace") as stream:
            number = next((number for number, text in enumerate(stream, 1) if "\ufffd" in text), 1)
        return InputError(
            f"{self.path}:{number}: this is not {self.encoding} text. Save the file as UTF-8, "
            "or name its encoding, such as data.encoding=cp1252."
        )


@contextmanager
def _bytes_of(path: Path) -> Iterator[BinaryIO]:
    try:
        with _opened(path) as stream:
            yield stream
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or f"cannot be unpacked ({error})"
        raise InputError(f"{path}: {reason}.") from None


def _opened(path: Path) -> Any:
    match formats.codec(path):
        case None:
            return path.open("rb")
        case "gzip":
            return gzip.open(path)
        case "bz2":
            return bz2.open(path)
        case codec:
            extras.require("tables", f"Unpacking {path}")
            import pyarrow

            return pyarrow.input_stream(str(path), compression=codec)


def small_enough(lines: Iterator[Line]) -> list[Line] | None:
    """The lines that hold anything, or None as soon as they prove too many to keep in memory."""
    kept, characters = [], 0
    for line in lines:
        if not line.text.isspace():
            kept.append(line)
            characters += len(line.text)
            if len(kept) > SMALL_ROWS or characters > SMALL_CHARACTERS:
                return None
    return kept
