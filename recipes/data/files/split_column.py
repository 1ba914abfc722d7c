"""Tells a table's training rows from its held-out ones, where a column says which is which."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from random import Random

from ....errors import InputError
from ..source import Source, in_memory
from .columns import NO_COLUMN, Column
from .lines import SMALL_ROWS
from .rows import Row
from .splits import VALIDATION

SPLIT = Column("split", ("split",), required=False)
_HELD_OUT = (*VALIDATION, "validate", "development", "eval", "evaluation", "testing", "holdout", "heldout")
_FIRST_WORD = re.compile(r"[a-z]*")  # of such as dev-clean and test2017


def held_out_as(row: Row) -> str | None:
    """The name of the held-out split that the row is in, if it is in one."""
    if not (cell := row.cells.get(SPLIT.role)):
        return None
    [word, *_] = _FIRST_WORD.findall(str(cell).strip().casefold())
    return word if word in _HELD_OUT else None


def require(roles: list[str], row: Row) -> Row:
    """Refuses a row that lacks a cell. Test rows often come without their labels, and may never be read."""
    for role in roles:
        if not row.has(role) and not held_out_as(row):
            row.require(role)
    return row


def with_splits(table: Source[Row]) -> Source[Row]:
    """The table, able to give either side. JSON rows may have the field though the first one lacks it."""
    return replace(
        table, for_training=lambda: _training_rows(table), for_validation=lambda: _validation_rows(table)
    )


def _training_rows(table: Source[Row]) -> Source[Row]:
    kept = _where(table, lambda row: held_out_as(row) is None)
    if kept.count == 0:
        raise InputError(
            f"{table.name}: its split column marks every row as held out. To train on them all the same, "
            f"set data.split_column={NO_COLUMN}."
        )
    if table.count is not None and kept.count is not None and kept.count < table.count:
        return _saying(kept, f"{table.count - kept.count:,} validation or test row(s) left out")
    if SPLIT.role not in table.headings:
        return kept
    return _saying(
        kept, "no row is marked as held out" if table.count else "validation and test rows left out"
    )


def _validation_rows(table: Source[Row]) -> Source[Row]:
    """Those of the first held-out split that it has. A table that has none is read whole."""
    if table.count is None and SPLIT.role not in table.headings:
        return table
    present = set(map(held_out_as, islice(table.shuffled(Random(0)), SMALL_ROWS)))
    for name in sorted(_HELD_OUT, key=lambda name: name.startswith("test")):
        if name in present:
            return _saying(_where(table, _is_in(name)), f"the rows of its {name} split")
    # A large table may be sorted, with its held-out rows at the end.
    if table.count is None and any(map(held_out_as, table.shuffled(Random(0)))):
        return _saying(_where(table, lambda row: held_out_as(row) is not None), "its held-out rows")
    return table


def _is_in(name: str) -> Callable[[Row], bool]:
    return lambda row: held_out_as(row) == name


def _where(table: Source[Row], wanted: Callable[[Row], bool]) -> Source[Row]:
    if table.in_order is None:
        return replace(table, shuffled=lambda random: filter(wanted, table.shuffled(random)))
    kept = in_memory(table.name, list(filter(wanted, table.in_order())), table.headings)
    return replace(kept, origin=table.origin, classes=table.classes)


def _saying(table: Source[Row], note: str) -> Source[Row]:
    return replace(table, origin="; ".join(filter(None, (table.origin, note))))
