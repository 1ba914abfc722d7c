"""How a table's lines become cells: JSON lines, or delimited text with or without a header."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

from ....errors import InputError
from ... import options
from ...config import Config
from . import columns as column_names
from . import formats
from .columns import Column
from .lines import SMALL_CHARACTERS, Line, TextFile

NAMED_DELIMITERS = {"tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|"}
MOST_TITLE_LINES = 10
QUOTED_CELL = re.compile(r'(?<![^\t\n])"(?:[^"\t\n]|"")*"(?![^\t\n])')
SPANNING_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]|"")*"(?![^\t\n])')
# A cell of many lines, which the end of the file's head has cut.
CUT_CELL = re.compile(r'(?<![^\t\n])"(?:[^"\t\n]|"")*\n(?:[^"\t]|"")+\Z')
COLUMN_NAME = re.compile(r"[A-Za-z][\w-]*")

csv.field_size_limit(max(csv.field_size_limit(), SMALL_CHARACTERS))  # a cell may hold a whole document


class BadRow(Exception):
    """What is wrong with a row. Whoever catches it knows the place."""


@dataclass(frozen=True)
class Hints:
    """What the user says about a table, where it cannot be told from the file."""

    header: bool | None
    delimiters: str
    total_row: bool | None
    names: tuple[str, ...] = ()  # the columns of a known layout that has no header, and seldom quotes

    @classmethod
    def given_in(cls, config: Config) -> "Hints":
        delimiter = options.text(config, "data.delimiter")
        if delimiter and delimiter not in NAMED_DELIMITERS.values():
            delimiter = NAMED_DELIMITERS[options.choice(config, "data.delimiter", NAMED_DELIMITERS, "")]
        header, total_row = (options.optional_flag(config, f"data.{key}") for key in ("header", "total_row"))
        return cls(header, delimiter or "".join(NAMED_DELIMITERS.values()), total_row)


@dataclass(frozen=True)
class JsonLayout:
    keys: dict[str, str]  # of each role's field
    headings: dict[str, str]  # those of the keys that the first row has
    first_line: int = 1

    def records(self, lines: Iterator[Line]) -> Iterator[Line]:
        return lines

    def cells(self, line: Line) -> dict[str, Any]:
        fields = _json_fields(line.text)
        return {role: fields.get(name) for role, name in self.keys.items()}

    def every_cell(self, line: Line) -> dict[str, Any]:
        try:
            return _json_fields(line.text)
        except BadRow:  # reported with its own line, when its turn comes
            return {}


@dataclass(frozen=True)
class DelimitedLayout:
    delimiter: str
    quoted: bool
    keys: dict[str, int]  # each role's position
    width: int
    first_line: int
    headings: dict[str, str]

    def records(self, lines: Iterator[Line]) -> Iterator[Line]:
        return _records(lines, self.delimiter, self.quoted, self.width)

    def cells(self, line: Line) -> dict[str, Any]:
        cells = _split(line.text, self.delimiter, self.quoted)
        may_be_title = self.first_line == 1 and not line.offset and line.number <= MOST_TITLE_LINES
        # A tab is never part of a sentence, but an unquoted comma is, and would shift the columns.
        spills = self.delimiter != "\t" and any(cells[self.width :])
        if not any(cells[1:]) and max(self.keys.values()) and may_be_title:
            cells = cells[:1]  # a spreadsheet pads a title with empty cells
        if spills or len(cells) <= max(self.keys.values()):
            hint = " If this line is a title, remove it." if len(cells) == 1 and may_be_title else ""
            hint = f' Quote a cell that holds "{self.delimiter}".' if spills else hint
            raise BadRow(f"{len(cells)} column(s) where the table has {self.width}.{hint}")
        return {role: cells[position] for role, position in self.keys.items()}

    def every_cell(self, line: Line) -> dict[int, str]:
        return dict(enumerate(lenient_split(line.text, self.delimiter)))


Layout = JsonLayout | DelimitedLayout


def detect(file: TextFile, head: list[Line], columns: Sequence[Column], hints: Hints) -> Layout:
    """`head` is the file's first lines that hold anything."""
    if formats.suffix(file.path) in formats.JSON or head[0].text.lstrip().startswith('{"'):
        return json_layout(file, head, columns)
    named = _under_header(file, head, columns, hints.delimiters) if hints.header is not False else None
    if named:
        return named
    if hints.names:
        with _placed(file, head[0]):
            positions = column_names.choose(columns, hints.names, [])
        headings = {role: str(position + 1) for role, position in positions.items()}
        as_tabs = [line._replace(text=line.text.replace(hints.delimiters, "\t")) for line in head]
        quoted = hints.delimiters in ",;" or _is_quoted(as_tabs, "\t")
        return DelimitedLayout(hints.delimiters, quoted, positions, len(hints.names), 1, headings)
    return _by_position(file, head, columns, hints)


def json_layout(file: TextFile, head: list[Line], columns: Sequence[Column]) -> JsonLayout:
    with _placed(file, head[0]):
        names = list(_json_fields(head[0].text))
        sample = []
        for line in head:
            with suppress(BadRow):  # reported with its own line, when its turn comes
                fields = _json_fields(line.text)
                sample.append([fields.get(name) for name in names])
        found = {role: names[index] for role, index in column_names.choose(columns, names, sample).items()}
    # An optional field, such as a manifest's offset, may first appear on a later line.
    unseen = {column.role: column.usual_names[0] for column in columns}
    return JsonLayout(unseen | found, found)


@contextmanager
def _placed(file: TextFile, line: Line) -> Iterator[None]:
    try:
        yield
    except (BadRow, column_names.Unclear) as error:
        raise InputError(f"{file.place(line)}: {error}") from None


def _records(lines: Iterator[Line], delimiter: str, quoted: bool, width: int) -> Iterator[Line]:
    """Joins the lines of a quoted cell that spans several, and drops a spreadsheet's empty rows."""
    for first in lines:
        taken = _continued(first, lines, delimiter) if quoted and first.text.count('"') % 2 else [first]
        # Between tabs, a stray quote among rows that each have all their cells is text, as in Common Voice.
        are_whole = (
            delimiter == "\t" and width > 2 and all(line.text.count("\t") == width - 1 for line in taken)
        )
        if len(taken) > 1 and not are_whole:
            taken = [first._replace(text="".join(line.text for line in taken))]
        yield from (line for line in taken if line.text.strip(f'{delimiter}" \r\n'))


def _continued(first: Line, following: Iterator[Line], delimiter: str) -> list[Line]:
    """The line, with as many of the next ones as the csv module takes to finish its row."""
    taken = []

    def texts() -> Iterator[str]:
        for line in chain([first], following):
            taken.append(line)
            yield line.text

    with suppress(csv.Error):  # splitting the row meets the fault again, and reports it
        next(csv.reader(texts(), delimiter=delimiter, skipinitialspace=True))
    return taken


def _sample(lines: list[Line], delimiter: str, quoted: bool, width: int) -> list[list[str]]:
    return [lenient_split(line.text, delimiter) for line in _records(iter(lines), delimiter, quoted, width)]


def _json_fields(text: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        reason = getattr(error, "msg", "nested too deeply")
        raise BadRow(f"not JSON ({reason}). Each line must be one whole object, with no title.") from None
    if not isinstance(record, dict):
        raise BadRow(f"a JSON {type(record).__name__}, where each row must be one object.")
    fields = {}
    for name, value in record.items():
        if isinstance(value, dict):
            fields.update({f"{name}.{inner}".casefold(): cell for inner, cell in value.items()})
        else:
            fields[name.casefold()] = value
    return fields


def _under_header(
    file: TextFile, head: list[Line], columns: Sequence[Column], delimiters: str
) -> DelimitedLayout | None:
    for index, line in enumerate(head[: MOST_TITLE_LINES + 1]):
        for delimiter in "\t" if "\t" in line.text.strip() else delimiters:
            names = lenient_split(line.text, delimiter)
            if not column_names.missing(columns, names) and (len(names) > 1 or delimiter == ","):
                quoted = _is_quoted(head, delimiter)
                with _placed(file, line):
                    sample = _sample(head[index + 1 :], delimiter, quoted, len(names))
                    positions = column_names.choose(columns, names, sample)
                headings = {role: names[position] for role, position in positions.items()}
                return DelimitedLayout(delimiter, quoted, positions, len(names), line.number + 1, headings)
    return None


def _by_position(
    file: TextFile, head: list[Line], columns: Sequence[Column], hints: Hints
) -> DelimitedLayout:
    def shape(delimiter: str) -> tuple[int, int]:
        """How many lines agree on a number of columns, and that number."""
        widths = Counter(len(lenient_split(line.text, delimiter)) for line in head)
        if widths[1] > len(head) / 2:
            return 0, 1
        if delimiter == "\t":
            return len(head), max(widths, key=lambda width: (width > 1, widths[width]))
        return max(((lines, width) for width, lines in widths.items() if width > 1), default=(0, 1))

    delimiter = max(hints.delimiters, key=lambda delimiter: shape(delimiter)[0])
    width = shape(delimiter)[1]
    rows = [(line, lenient_split(line.text, delimiter)) for line in head]
    rows = [(line, cells) for line, cells in rows if any(cells)] or rows
    first, names = next(((line, cells) for line, cells in rows if sum(map(bool, cells)) > 1), rows[0])
    # Single words above sentences are names that we do not know; above single words they are data.
    wordlike = [all(COLUMN_NAME.fullmatch(cell) for cell in cells if cell) for _, cells in rows]
    looks_named = all(COLUMN_NAME.fullmatch(name) for name in names if name) and not all(wordlike[:3])
    needed = [column for column in columns if column.required]
    has_header = looks_named if hints.header is None else hints.header
    lacking = column_names.missing(columns, names)
    numbers = [str(number) for number in range(1, width + 1)]
    has_names = any(column.named and column.named not in numbers for column in columns)
    if lacking and (has_header or width < len(needed) or has_names):
        hint = " If that line is data, set data.header=false." if looks_named else ""
        hint = hint if width > 1 else "".join(f" {c.alternative}" for c in lacking if c.alternative)
        raise InputError(f"{file.place(first)}: {column_names.complaint(lacking[0], names)}{hint}")
    if delimiter != "\t" and len({d for d in hints.delimiters if shape(d)[0] == shape(delimiter)[0]}) > 1:
        raise InputError(
            f"{file.path} has no header, and more than one delimiter fits it. "
            f"Set data.delimiter to one of {', '.join(NAMED_DELIMITERS)}."
        )
    positions = {column.role: numbers.index(column.named) for column in columns if column.named in numbers}
    free = (position for position in count() if position not in positions.values())
    positions |= {column.role: next(free) for column in needed if column.role not in positions}
    quoted = _is_quoted(head, delimiter)
    with _placed(file, first):
        sample = column_names.Sample(numbers, _sample(head, delimiter, quoted, width))
        column_names.require_plausible(columns, sample, positions)
    headings = {role: str(position + 1) for role, position in positions.items()}
    return DelimitedLayout(delimiter, quoted, positions, width, 1, headings)


def _is_quoted(head: list[Line], delimiter: str) -> bool:
    """Tab-separated corpora seldom quote, so there a quote is text unless all of them enclose cells."""
    if delimiter != "\t":
        return True
    text = "".join(line.text for line in head)
    is_ragged = len({line.text.count("\t") for line in head}) > 1
    rest = CUT_CELL.sub("", SPANNING_CELL.sub("", text)) if is_ragged else QUOTED_CELL.sub("", text)
    return '"' in text and '"' not in rest


def _split(text: str, delimiter: str, quoted: bool) -> list[str]:
    if not quoted or '"' not in text:
        return [cell.strip() for cell in text.split(delimiter)]
    try:
        reader = csv.reader([text.strip("\r\n ")], delimiter=delimiter, skipinitialspace=True, strict=True)
        return [cell.strip() for cell in next(reader)]
    except csv.Error as error:
        if delimiter == "\t" and "\n" not in text.rstrip():
            return _split(text, delimiter, quoted=False)
        raise BadRow(f"a quote is out of place or never closed ({error}).") from None


def lenient_split(text: str, delimiter: str) -> list[str]:
    try:
        return _split(text, delimiter, quoted=True)
    except BadRow:
        return _split(text, delimiter, quoted=False)
