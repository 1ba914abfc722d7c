"""Reads Parquet and Arrow tables, a batch at a time."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from random import Random
from typing import Any

import pyarrow
from pyarrow import ipc, parquet

from ....errors import InputError
from ..shuffling import interleaved, mixed, scattered
from ..source import Source, in_memory
from . import columns as column_names
from . import formats, lines, totals
from .columns import SAMPLE_ROWS, Column
from .rows import Row
from .split_column import require

SMALL_BYTES = 64_000_000
BATCH_ROWS = 64
PARTS_AT_ONCE = 8
WINDOW_ROWS = 16_384


class _Parquet:
    """Its parts are row groups."""

    def __init__(self, path: Path) -> None:
        # Without a buffer, a row group's whole column is read at once, and some files have only one group.
        self._open = partial(parquet.ParquetFile, path, buffer_size=1 << 16, pre_buffer=False)
        with self._open() as file:
            self._metadata, self.schema, self.parts = file.metadata, file.schema_arrow, file.num_row_groups

    def batches(self, part: int, names: list[str]) -> Iterator[Any]:
        with self._open(metadata=self._metadata) as file:
            yield from file.iter_batches(BATCH_ROWS, [part], names, use_threads=False)

    def rows_before(self, part: int) -> int:
        return sum(self._metadata.row_group(index).num_rows for index in range(part))


class _Arrow:
    """Its parts are record batches. The stream format of `save_to_disk` has no index, so it is one part."""

    def __init__(self, path: Path) -> None:
        self._path = str(path)
        with path.open("rb") as stream:
            self._is_indexed = stream.read(6) == b"ARROW1"
        reader = self._open()
        self.schema, self.parts = reader.schema, reader.num_record_batches if self._is_indexed else 1

    def batches(self, part: int, names: list[str]) -> Iterator[Any]:
        for batch in [self._open().get_batch(part)] if self._is_indexed else self._open():
            wanted = batch.select(names)
            for start in range(0, len(wanted), BATCH_ROWS):
                yield wanted.slice(start, BATCH_ROWS)

    def rows_before(self, part: int) -> int:
        reader = self._open()
        return sum(len(reader.get_batch(index)) for index in range(part))

    def _open(self) -> Any:
        open_reader = ipc.open_file if self._is_indexed else ipc.open_stream
        return open_reader(pyarrow.memory_map(self._path), options=ipc.IpcReadOptions(use_threads=False))


class _Table:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = _Parquet(path) if formats.suffix(path) in (".parquet", ".pq") else _Arrow(path)
        self.parts = self._file.parts
        self.fields = dict(_leaves(self._file.schema))
        self.classes = _class_names(self._file.schema)

    def rows(self, part: int, headings: dict[str, str]) -> Iterator[Row]:
        """`headings` names the column of each role."""
        names = list(dict.fromkeys(self.fields[heading][0] for heading in headings.values()))
        with _explained(self._path):
            records = (record for batch in self._file.batches(part, names) for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                cells = {role: self._cell(record, heading) for role, heading in headings.items()}
                yield Row(cells, self._path, partial(self._place, part, number))

    def in_order(self, headings: dict[str, str]) -> Iterator[Row]:
        return chain.from_iterable(self.rows(part, headings) for part in range(self.parts))

    def _cell(self, record: dict[str, Any], heading: str) -> Any:
        name, inner = self.fields[heading]
        value = record[name]
        if inner and value is not None:
            return value[inner]
        if isinstance(value, dict):
            return value.get("bytes") or value.get("path")
        if name in self.classes and isinstance(value, int):
            return self.classes[name].get(value)
        return value

    def _place(self, part: int, number: int) -> str:
        return f"{self._path}, row {self._file.rows_before(part) + number}"


def read_columnar(path: Path, columns: Sequence[Column], total_row: bool | None) -> Source[Row]:
    with _explained(path):
        table = _Table(path)
    header = list(table.fields)
    sample = islice(table.in_order({heading: heading for heading in header}), SAMPLE_ROWS)
    try:
        found = column_names.choose(columns, header, [list(row.cells.values()) for row in sample])
    except column_names.Unclear as error:
        raise InputError(f"{path}: {error}") from None
    headings = {role: header[index] for role, index in found.items()}
    classes = tuple(table.classes.get(headings.get("label", ""), {}).values())
    required = [column.role for column in columns if column.required]

    checked = partial(require, required)
    closing = totals.Totals(
        partial(table.in_order, headings), lambda row: row.cells, required, lambda row: row.place(), total_row
    )

    def rows(part: int) -> Iterator[Row]:
        found = table.rows(part, headings)
        return closing.left_out_of(found) if part == table.parts - 1 else found

    first, size = [], 0
    for row in table.in_order(headings):
        first.append(row)
        size += sum(len(cell if isinstance(cell, bytes) else str(cell)) for cell in row.cells.values())
        if len(first) > lines.SMALL_ROWS or size > SMALL_BYTES:
            break
    else:
        if not first:
            raise InputError(f"{path} has no rows.")
        examples = list(map(checked, closing.left_out_of(first)))
        origin = totals.NOTE if len(examples) < len(first) else ""
        return replace(in_memory(path.name, examples, headings), classes=classes, origin=origin)
    window = min(len(first), WINDOW_ROWS)

    def shuffled(random: Random) -> Iterator[Row]:
        parts = map(rows, scattered(table.parts, random))
        return map(checked, mixed(interleaved(parts, PARTS_AT_ONCE), window, random))

    return Source(path.name, shuffled, headings=headings, classes=classes)


def _leaves(schema: Any) -> Iterator[tuple[str, tuple[str, str | None]]]:
    """Each heading, with its column and the field in it. `datasets` stores a file as bytes and a path."""
    for field in schema:
        inner = [child.name for child in field.type] if pyarrow.types.is_struct(field.type) else []
        if inner and "bytes" not in inner:
            yield from ((f"{field.name}.{name}", (field.name, name)) for name in inner)
        else:
            yield field.name, (field.name, None)


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """`datasets` stores a class as a number, and the names of the numbers in the schema."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return {
        name: dict(enumerate(feature["names"]))
        for name, feature in described.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"{path} cannot be read as a {formats.suffix(path)} table: {reason}") from None
