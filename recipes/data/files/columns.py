"""Finds the columns that a reader needs among those that a file has."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ... import options
from ...config import Config
from . import totals
from .contents import NUMBER, NUMBERING, Cells, Kind, as_text, mostly

SAMPLE_ROWS = 200
NO_COLUMN = "none"


class Unclear(Exception):
    """Why the columns cannot be chosen. Whoever catches it knows the place."""


@dataclass(frozen=True)
class Column:
    role: str  # users name the column in data.<role>_column
    usual_names: tuple[str, ...]
    holds: Kind | None = None
    vaguer_names: tuple[str, ...] = ()  # these yield to a usual name without a question
    required: bool = True
    named: str | None = None
    # Failing a usual name: given a header's names, those that could be it, the likeliest first.
    candidates: Callable[[list[str]], list[str]] | None = None
    alternative: str = ""  # what else a user may have meant, where a file has a single column
    # A model's input is never an id or a label, so such a column gives way to another whose name fits.
    is_input: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return self.usual_names + self.vaguer_names


def configured(columns: Sequence[Column], config: Config) -> tuple[Column, ...]:
    """With the names that the user gave, and without the optional ones that the user turned off."""
    named = (replace(c, named=options.text(config, f"data.{c.role}_column")) for c in columns)
    return tuple(column for column in named if column.required or column.named != NO_COLUMN)


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def find(columns: Sequence[Column], header: Sequence[str]) -> dict[str, int]:
    """The position of each role that the header has, by names alone."""
    found: dict[str, int] = {}
    by_name = [(c, _by_name(c, columns, header)) for c in sorted(columns, key=lambda c: c.named is None)]
    guessed = [(column, _guessed(column, header)) for column in columns if not column.named]
    for column, indices in by_name + guessed:
        free = [index for index in indices if index not in found.values()]
        if free and column.role not in found:
            found[column.role] = free[0]
    return found


def _by_name(column: Column, columns: Sequence[Column], header: Sequence[str]) -> list[int]:
    """The positions that answer to the column's names, the likeliest first."""
    # Beside `translation.en` and `translation.ro`, a lone `source` says where the pair came from.
    if not column.named and sum("." in header[index] for index in _guessed(column, header)) > 1:
        guessing = (other for other in columns if other.candidates)
        if not all(other.named or _answering(other.names, header) for other in guessing):
            return []
    return _answering([plain(column.named)] if column.named else column.names, header)


def _answering(names: Sequence[str], header: Sequence[str]) -> list[int]:
    """`translation.en` also answers to `en`, after a column of that very name."""
    spellings = [plain(name) for name in header], [plain(name.rpartition(".")[2]) for name in header]
    indices = (i for name in names for spelt in spellings for i in range(len(header)) if spelt[i] == name)
    return list(dict.fromkeys(indices))


def _guessed(column: Column, header: Sequence[str]) -> list[int]:
    if not column.candidates:
        return []
    names = list(map(plain, header))
    return [names.index(name) for name in column.candidates(names)]


class Sample:
    """A table's first rows, by column."""

    def __init__(self, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        self.header = header
        examples = [row for row in rows if not totals.has_the_form(dict(enumerate(row)), range(len(row)))]
        self._columns = [
            [as_text(row[index]) if index < len(row) else "" for row in examples]
            for index in range(len(header))
        ]

    def cells(self, index: int) -> Cells:
        return [cell for cell in self._columns[index] if cell]

    def misfits(self, column: Column, index: int) -> bool:
        return bool(column.holds and column.holds.surely_not(self.cells(index)))

    def competes(self, column: Column, index: int, other: int) -> bool:
        """Whether the other column could serve as well, and would give other examples."""
        if not column.holds or not self.cells(other) or self.misfits(column, other):
            return False
        return self.misfits(column, index) or not column.holds.agree(
            self._columns[index], self._columns[other]
        )

    def shown(self, index: int) -> str:
        example = next(iter(self.cells(index)), "")
        return f'"{self.header[index]}" (as in "{" ".join(example[:40].split())}")'


def choose(columns: Sequence[Column], header: Sequence[str], rows: Sequence[Sequence[Any]]) -> dict[str, int]:
    """As `find`, but refuses where two columns compete for a role, or the first `rows` belie a name."""
    for column in missing(columns, header):
        raise Unclear(complaint(column, header))
    sample, names = Sample(header, rows), list(header)
    while (index := _giving_way(columns, names, sample)) is not None:
        names[index] = ""
    found = find(columns, names)
    for column in (column for column in columns if column.role in found):
        index = found[column.role]
        name = header[index]
        if list(map(plain, header)).count(plain(name)) > 1:
            raise Unclear(f'two columns are called "{name}". Rename the one that is not the {column.role}.')
        if column.named:
            continue
        if index not in _by_name(column, columns, names) and mostly(NUMBER, sample.cells(index)):
            raise _doubt(column, index, sample, "it holds numbers")
        for other in _namesakes(column, columns, names, index, sample):
            if other not in found.values() and sample.competes(column, index, other):
                raise Unclear(
                    f"the {column.role} could be column {sample.shown(index)} or {sample.shown(other)}. "
                    f"Name it in data.{column.role}_column."
                )
    require_plausible(columns, sample, found)
    return found


def _giving_way(columns: Sequence[Column], names: list[str], sample: Sample) -> int | None:
    """A column that cannot be what its name suggests, where another name fits with no such doubt."""
    found = find(columns, names)
    for column in (column for column in columns if column.role in found and not column.named):
        index = found[column.role]
        # A language's code may mean something else, as "No" does.
        is_guess = index not in _by_name(column, columns, names)
        is_numbering = is_guess and mostly(NUMBERING, sample.cells(index))
        if is_numbering or (column.is_input and sample.misfits(column, index)):
            others = [*names[:index], "", *names[index + 1 :]]
            if not missing(columns, others):
                is_better = not sample.misfits(column, find(columns, others)[column.role])
                if is_numbering or is_better:
                    return index
    return None


def _namesakes(
    column: Column, columns: Sequence[Column], names: list[str], index: int, sample: Sample
) -> list[int]:
    """The columns whose names suit the role as well as that at `index` does."""

    def vagueness(position: int) -> tuple[bool, bool]:
        return position not in _answering(column.usual_names, names), "." in names[position]

    by_name = _by_name(column, columns, names)
    if index in by_name and not sample.misfits(column, index):
        by_name = [other for other in by_name if vagueness(other) <= vagueness(index)]
    # One language may be a note beside a source and a target. Two are another way to read the table.
    guessed = [other for other in _guessed(column, names) if not sample.misfits(column, other)]
    if len(guessed) < 2:
        return by_name
    return by_name + (guessed[:1] if column.is_input else guessed[1:])


def require_plausible(columns: Sequence[Column], sample: Sample, found: dict[str, int]) -> None:
    """Refuses a column that holds the wrong kind of thing while the right kind goes unread or misread."""
    read = {found[column.role]: column for column in columns if column.role in found}
    doubted = [index for index, column in read.items() if not column.named and sample.misfits(column, index)]
    spare = [index for index in range(len(sample.header)) if index not in read or index in doubted]
    for index in doubted:
        column = read[index]
        assert column.holds
        for other in spare:
            if other != index and column.holds.surely(sample.cells(other)):
                raise _doubt(column, index, sample, f'"{sample.header[other]}" holds {column.holds.name}')
        if not column.required:
            raise _doubt(column, index, sample, f"it holds no {column.holds.name}")


def _doubt(column: Column, index: int, sample: Sample, reason: str) -> Unclear:
    key = f"data.{column.role}_column"
    way_out = f"Name the column in {key}" + ("" if column.required else f", or set {key}={NO_COLUMN}")
    return Unclear(f"column {sample.shown(index)} may not be the {column.role}: {reason}. {way_out}.")


def missing(columns: Sequence[Column], header: Sequence[str]) -> list[Column]:
    found = find(columns, header)
    return [column for column in columns if (column.required or column.named) and column.role not in found]


def complaint(column: Column, header: Sequence[str]) -> str:
    has = ", ".join(f'"{name[:40]}"' for name in header[:12])
    if column.named:
        return f'there is no column "{column.named}" (data.{column.role}_column) among {has}.'
    return f"found no {column.role} column among {has}. Name it in data.{column.role}_column."
