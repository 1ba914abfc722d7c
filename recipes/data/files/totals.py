"""Leaves out the rows of totals that a spreadsheet adds below a table."""

import math
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, TypeVar

from ....errors import InputError
from .contents import as_text

T = TypeVar("T")

MOST_ROWS = 4  # such as a subtotal, a total, a count and an average
MOST_VALUES = 100_000
NOTE = "closing totals left out"
FIGURE = r"[-+=$€£( ]*\d[\d.,' ]*[%$€£]?( (rows?|items?|records?|entries|lines?|examples?|pairs?|files?))?\)?"
HEADING = re.compile(
    rf"((grand|sub|overall)[ _-]?)?(totals?|sum|count|average|mean)( (rows|count))?[ :.=]*({FIGURE})?",
    re.IGNORECASE,
)
RESULT = re.compile(rf"{FIGURE}([eE][-+]?\d+)?|=[A-Za-z]+\(.*\)")  # a formula, where it was saved unevaluated


def has_the_form(cells: Mapping[Any, Any], needed: Collection[Any]) -> bool:
    """Whether a row holds a word such as "Total", and otherwise only figures and blanks where it matters."""
    texts = {column: _text(cell) for column, cell in cells.items()}
    words = [
        text
        for column, text in texts.items()
        if HEADING.fullmatch(text) or (column in needed and text and not RESULT.fullmatch(text))
    ]
    return len(words) == 1 and bool(HEADING.fullmatch(words[0]))


@dataclass
class _Tally:
    """One column of the rows above."""

    values: set[float] = field(default_factory=set)
    filled: int = 0
    figures: int = 0
    headings: int = 0
    sum: float = 0.0
    last: float = math.nan

    def add(self, text: str) -> None:
        self.filled += bool(text)
        self.figures += bool(RESULT.fullmatch(text))
        self.headings += bool(HEADING.fullmatch(text))
        if math.isfinite(number := _number(text)):
            self.sum, self.last = self.sum + number, number
            if len(self.values) < MOST_VALUES:
                self.values.add(number)

    def adds_up_to(self, text: str) -> bool:
        """Whether it is their count, their sum, or their mean to as many decimals as it shows."""
        number, decimals = _number(text), len(text.replace(",", ".").partition(".")[2])
        results = [self.filled, self.sum, *([self.sum / self.filled] if decimals and self.filled else [])]
        return any(math.isclose(number, round(result, decimals)) for result in results)


@dataclass(frozen=True)
class Totals(Generic[T]):
    rows: Callable[[], Iterator[T]]  # the whole table, read again only if its last row has the form
    cells: Callable[[T], Mapping[Any, Any]]  # by column
    needed: Collection[Any]  # the columns that every example fills
    place: Callable[[T], str]
    stated: bool | None  # data.total_row

    def left_out_of(self, rows: Iterable[T]) -> Iterator[T]:
        """`rows` reach to the table's end."""
        last: deque[T] = deque()
        for row in rows:
            last.append(row)
            if len(last) > MOST_ROWS:
                yield last.popleft()
        yield from islice(last, len(last) - len(self.among(list(last))))

    def among(self, last: list[T]) -> list[T]:
        """Those of the table's last rows that are totals."""
        doubtful: list[T] = []
        while self.stated is not False and len(doubtful) < min(len(last), MOST_ROWS):
            if not has_the_form(self.cells(row := last[-1 - len(doubtful)]), self.needed):
                break
            doubtful.append(row)
        if not doubtful:
            return []
        tallies: dict[Any, _Tally] = {}
        above = sum(1 for _ in self.rows()) - len(doubtful)
        for row in islice(self.rows(), above):
            for column, cell in self.cells(row).items():
                tallies.setdefault(column, _Tally()).add(_text(cell))
        found = []
        for row in doubtful:
            if not (above and self._is_total(row, tallies, above)):
                break
            found.append(row)
        return found

    def _is_total(self, row: T, tallies: dict[Any, _Tally], above: int) -> bool:
        cells = {column: _text(cell) for column, cell in self.cells(row).items()}
        if self.stated or not all(cells.get(column) for column in self.needed):
            return True
        is_proper = is_doubtful = False
        for column, tally in tallies.items():
            text = cells.get(column, "")
            if not text:
                if tally.figures == above:  # it has no id
                    return True
            elif HEADING.fullmatch(text):
                if tally.figures > tally.filled / 2:
                    return True
                if column not in self.needed and tally.headings:  # a usual word in this column
                    return False
            elif not RESULT.fullmatch(text):  # a remark
                continue
            elif not tally.figures:
                return True
            elif column not in self.needed and _number(text) == tally.last + 1:
                is_proper = True
            else:
                is_known, adds_up = _number(text) in tally.values, tally.adds_up_to(text)
                if adds_up and not is_known:
                    return True
                is_score = any(value % 1 for value in tally.values)
                is_in_range = is_score and min(tally.values) <= _number(text) <= max(tally.values)
                is_proper |= is_known or is_in_range
                is_doubtful |= adds_up or (column in self.needed and not (is_known or is_in_range))
        if is_proper and not is_doubtful:
            return False
        heading = next(filter(HEADING.fullmatch, cells.values()))
        raise InputError(
            f'{self.place(row)}: "{heading}" may be an example, or a spreadsheet\'s total of the rows above. '
            "Set data.total_row=true to leave this row out, or data.total_row=false to train on it."
        )


def _text(cell: Any) -> str:
    text = as_text(cell).strip("*")
    return "" if text in ("-", "\u2013", "\u2014") else text


def _number(text: str) -> float:
    """Reads 1,234 as a thousand and more, and 0,5 as a half."""
    try:
        return float(re.sub(r"[ ']|(?<=[1-9]),(?=\d{3}\b)", "", text).replace(",", "."))
    except ValueError:
        return math.nan
