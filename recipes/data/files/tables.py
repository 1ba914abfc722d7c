"""Reads a table of any format, or its shards, as shuffled rows, without loading a large one."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from random import Random

from ....errors import InputError
from ... import extras, options
from ...config import Config
from ..shuffling import interleaved, mixed
from ..source import Source, in_memory
from . import formats, json_arrays, layouts, totals
from .columns import SAMPLE_ROWS, Column, configured, plain
from .lines import SMALL_CHARACTERS, SMALL_ROWS, Line, TextFile, small_enough
from .rows import Row
from .split_column import SPLIT, require, with_splits
from .splits import name_of

SCATTERED_WINDOW = 8192
SHARDS_AT_ONCE = 4


def text_file(path: Path, config: Config) -> TextFile:
    return TextFile.at(path, options.text(config, "data.encoding"))


def read_table(
    shards: Sequence[Path], columns: Sequence[Column], config: Config, hints: layouts.Hints | None = None
) -> Source[Row]:
    return with_splits(_read_shards(shards, (*columns, SPLIT), config, hints))


def _read_shards(
    shards: Sequence[Path], columns: Sequence[Column], config: Config, hints: layouts.Hints | None
) -> Source[Row]:
    """Shards give the same rows in the same order as one small file would."""
    wanted = configured(columns, config)
    hints = hints or layouts.Hints.given_in(config)
    encoding = options.text(config, "data.encoding")

    def read(path: Path) -> Source[Row]:
        if formats.suffix(path) in formats.COLUMNAR:
            return _read_columnar(path, path.stat().st_mtime_ns, wanted, hints.total_row)
        return _read_text(TextFile.at(path, encoding), wanted, hints)

    first = read(shards[0])
    if len(shards) == 1:
        return first

    def read_alike(path: Path) -> Source[Row]:
        shard = read(path)
        for role in (column.role for column in columns if column.required):
            if plain(shard.headings[role]) != plain(first.headings[role]):
                raise InputError(
                    f'{path} has its {role} in "{shard.headings[role]}", and {shards[0].name} in '
                    f'"{first.headings[role]}". Shards must have the same columns.'
                )
        return shard

    def shuffled(random: Random) -> Iterator[Row]:
        waiting = (read_alike(path).shuffled(random) for path in random.sample(shards, len(shards)))
        return interleaved(waiting, SHARDS_AT_ONCE)

    is_small = sum(path.stat().st_size for path in shards) <= 4 * SMALL_CHARACTERS
    if is_small and (rows := _joined(map(read_alike, shards))):
        return replace(in_memory(name_of(shards), rows, first.headings), classes=first.classes)
    return Source(name_of(shards), shuffled, headings=first.headings, classes=first.classes)


def _joined(shards: Iterator[Source[Row]]) -> list[Row] | None:
    """All their rows, or None as soon as they prove too many to keep in memory."""
    rows: list[Row] = []
    for shard in shards:
        if shard.in_order is None:
            return None
        rows += shard.in_order()
        if len(rows) > SMALL_ROWS:
            return None
    return rows


@lru_cache(maxsize=2 * SHARDS_AT_ONCE)
def _read_columnar(
    path: Path, modified: int, columns: tuple[Column, ...], total_row: bool | None
) -> Source[Row]:
    extras.require("tables", f"Reading {path}")
    from .arrow import read_columnar  # pyarrow costs 30 MB, which most trials need not pay

    return read_columnar(path, columns, total_row)


@lru_cache(maxsize=2 * SHARDS_AT_ONCE)
def _read_text(file: TextFile, columns: tuple[Column, ...], hints: layouts.Hints) -> Source[Row]:
    is_array = json_arrays.is_array(file)
    from_start = partial(json_arrays.elements, file) if is_array else file.lines
    head = list(islice((line for line in from_start() if not line.text.isspace()), SAMPLE_ROWS))
    if not head:
        raise InputError(f"{file.path} is empty.")
    layout = (
        layouts.json_layout(file, head, columns) if is_array else layouts.detect(file, head, columns, hints)
    )
    required = [column.role for column in columns if column.required]

    def records(lines: Iterator[Line]) -> Iterator[Line]:
        body = (line for line in lines if line.offset or line.number >= layout.first_line)
        return (line for line in layout.records(body) if not line.text.isspace())

    def parse(line: Line) -> Row:
        try:
            row = Row(layout.cells(line), file.path, partial(file.place, line))
        except layouts.BadRow as error:
            raise InputError(f"{file.place(line)}: {error}") from None
        return require(required, row)

    needed = [layout.keys[role] for role in required]
    closing = totals.Totals(
        lambda: records(from_start()), layout.every_cell, needed, file.place, hints.total_row
    )
    rows = small_enough(records(from_start()))
    if rows == []:
        raise InputError(f"{file.path} has a header but no rows.")
    if rows:
        examples = list(map(parse, closing.left_out_of(rows)))
        origin = totals.NOTE if len(examples) < len(rows) else ""
        return replace(in_memory(file.path.name, examples, layout.headings), origin=origin)

    can_seek, window = False, SMALL_ROWS
    if is_array or formats.codec(file.path):
        window = min(window, SMALL_CHARACTERS * len(head) // sum(len(line.text) for line in head) + 1)
    elif file.can_seek and len(_preamble(file, layout.first_line)) < 512:
        # From the middle of a file, a line break inside a quoted cell looks like the end of a row.
        first_rows = islice(records(file.lines()), SMALL_ROWS // 10)
        can_seek = not any("\n" in line.text.rstrip() for line in first_rows)

    # A block does not know that it is the last, so there the totals are known by their text.
    left_out: set[str] = set()
    if can_seek and totals.has_the_form(layout.every_cell(file.last_line()), needed):
        left_out = {
            line.text.strip() for line in closing.among(list(deque(closing.rows(), totals.MOST_ROWS)))
        }

    def shuffled(random: Random) -> Iterator[Line]:
        if can_seek:
            lines = (
                line for line in records(file.scattered_lines(random)) if line.text.strip() not in left_out
            )
            return mixed(lines, SCATTERED_WINDOW, random)
        return mixed(closing.left_out_of(closing.rows()), window, random)

    origin = totals.NOTE if left_out else ""
    return Source(file.path.name, shuffled, headings=layout.headings, origin=origin).map(parse)


def _preamble(file: TextFile, first_line: int) -> bytes:
    """The title and header. Only the first block knows its line numbers, so they must fit in it."""
    return "".join(line.text for line in islice(file.lines(), first_line - 1)).encode()
