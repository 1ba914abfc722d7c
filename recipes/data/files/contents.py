"""What a column's first cells show it to hold, whatever its name says."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePath
from typing import Any

Cells = list[str]

CHARACTERS_SEEN = 2000
FEWEST_FOR_A_PATTERN = 5
STORED_FILE = "stored.bytes"  # stands for a file that the table holds itself
NUMBER = re.compile(r"[#+-]?\d[\d.,:/_)%+ TZe-]*")
NUMBERING = re.compile(rf"([A-Za-z]{{0,5}}|\w+[_-]){NUMBER.pattern}|[\da-fA-F-]{{12,}}")
ADDRESS = re.compile(r"\w+://\S+")
FILE_NAME = re.compile(r"(?!\w+://).*\S\.[A-Za-z]\w{1,3}")
SHORT_NAME = re.compile(r"(\S+ ){0,3}\S*[^\s.!?\u3002]")


@dataclass(frozen=True)
class Kind:
    """What a role's column should hold. Cells may be neither surely of the kind nor surely not."""

    name: str
    surely: Callable[[Cells], bool]
    surely_not: Callable[[Cells], bool]
    agree: Callable[[Cells, Cells], bool]  # whether the second column adds nothing to the first


def as_text(value: Any) -> str:
    if isinstance(value, list):
        value = " ".join(map(as_text, value[:CHARACTERS_SEEN]))
    if isinstance(value, dict):
        value = as_text(value.get("content") or value.get("value"))  # a chat's message
    if isinstance(value, bytes):
        return STORED_FILE
    return "" if value is None else str(value)[:CHARACTERS_SEEN].strip()


def mostly(pattern: re.Pattern[str], cells: Cells) -> bool:
    """Whether nine in ten match. A stray "n/a" does not change what a column is."""
    return bool(cells) and sum(not pattern.fullmatch(cell) for cell in cells) <= round(len(cells) / 10)


def _are_sentences(cells: Cells) -> bool:
    """Mostly different, and of several words. People's names and paths with spaces are not sentences."""
    worded = {
        cell
        for cell in cells
        if (" " in cell or not cell.isascii())
        and any(map(str.isalpha, cell))
        and not (cell.istitle() and SHORT_NAME.fullmatch(cell))
    }
    return len(worded) > len(cells) / 2 and not _are_bookkeeping(cells)


def _are_bookkeeping(cells: Cells) -> bool:
    """Numbers, ids, addresses, file names, labels, or one value throughout."""
    is_constant = len(cells) >= FEWEST_FOR_A_PATTERN and len(set(cells)) == 1
    is_listed = any(mostly(pattern, cells) for pattern in (NUMBERING, ADDRESS, FILE_NAME))
    return is_constant or is_listed or _are_few_names(cells)


def _are_few_names(cells: Cells) -> bool:
    return len(set(cells)) <= len(cells) / 2 and mostly(SHORT_NAME, cells)


def _are_classes(cells: Cells) -> bool:
    return len(set(cells)) > 1 and _are_few_names(cells)


def _are_whole_sentences(cells: Cells) -> bool:
    """A class may have a name of a few words."""
    return _are_sentences(cells) and sum(not SHORT_NAME.fullmatch(cell) for cell in cells) > len(cells) / 2


def _are_ids(cells: Cells) -> bool:
    """Each row has its own. Of plain numbers only a count is taken for ids, since scores differ too."""
    if len(cells) < FEWEST_FOR_A_PATTERN or len(set(cells)) < len(cells):
        return False
    if all(map(str.isdecimal, cells)):
        return all(int(later) == int(earlier) + 1 for earlier, later in pairwise(cells))
    is_listed = any(mostly(pattern, cells) for pattern in (NUMBERING, ADDRESS, FILE_NAME))
    return is_listed and not mostly(NUMBER, cells)


def _have_the_same_words(cells: Cells, others: Cells) -> bool:
    """As a transcript and its normalised form have, or a chat and its written-out text."""
    rows = [
        [set(re.findall(r"\w+", cell.casefold())) for cell in row] for row in zip(cells, others, strict=True)
    ]
    return sum(len(ours & theirs) for ours, theirs in rows) >= 0.75 * sum(len(theirs) for _, theirs in rows)


def _group_alike(cells: Cells, others: Cells) -> bool:
    """As a class's number and its name do."""
    return len(set(cells)) == len(set(others)) == len(set(zip(cells, others, strict=True)))


def _name_the_same_files(cells: Cells, others: Cells) -> bool:
    rows = zip(cells, others, strict=True)
    return all(STORED_FILE in row or PurePath(row[0]).stem == PurePath(row[1]).stem for row in rows)


SENTENCES = Kind("sentences", _are_sentences, _are_bookkeeping, _have_the_same_words)
CLASSES = Kind(
    "classes", _are_classes, lambda cells: _are_ids(cells) or _are_whole_sentences(cells), _group_alike
)
# In its first rows, a corpus may well have one clip of each speaker.
SPEAKERS = Kind("a few names", _are_classes, _are_whole_sentences, _group_alike)
FILES = Kind(
    "files",
    lambda cells: mostly(FILE_NAME, cells),
    lambda cells: bool(cells) and not any(map(FILE_NAME.fullmatch, cells)),
    _name_the_same_files,
)
