"""Finds the columns that a reader needs among those that a file has."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ... import options
from ...config import Config


@dataclass(frozen=True)
class Column:
    role: str  # users name the column in data.<role>_column
    usual_names: tuple[str, ...]
    required: bool = True
    named: str | None = None
    # Failing a usual name: given a header's names, those that could be it, the likeliest first.
    candidates: Callable[[list[str]], list[str]] | None = None
    alternative: str = ""  # what else a user may have meant, where a file has a single column

    def as_configured(self, config: Config) -> "Column":
        return replace(self, named=options.text(config, f"data.{self.role}_column"))


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def find(columns: Sequence[Column], header: Sequence[str]) -> dict[str, int]:
    """The position of each role that the header has. `translation.en` also answers to `en`."""
    spellings = [(plain(name), plain(name.rpartition(".")[2])) for name in header]
    found: dict[str, int] = {}

    def take(column: Column, indices: list[int]) -> None:
        free = [index for index in indices if index not in found.values()]
        if free and column.role not in found:
            found[column.role] = free[0]

    for column in sorted(columns, key=lambda column: column.named is None):
        for name in [plain(column.named)] if column.named else column.usual_names:
            take(column, [index for index, spelt in enumerate(spellings) if name in spelt])
    for column in columns:
        if column.candidates and not column.named:
            names = [whole for whole, _ in spellings]
            take(column, [names.index(name) for name in column.candidates(names)])
    return found


def missing(columns: Sequence[Column], header: Sequence[str]) -> list[Column]:
    found = find(columns, header)
    return [column for column in columns if (column.required or column.named) and column.role not in found]


def complaint(column: Column, header: Sequence[str]) -> str:
    has = ", ".join(f'"{name[:40]}"' for name in header[:12])
    if column.named:
        return f'there is no column "{column.named}" (data.{column.role}_column) among {has}.'
    return f"found no {column.role} column among {has}. Name it in data.{column.role}_column."
