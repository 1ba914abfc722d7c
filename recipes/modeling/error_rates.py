"""Word and character error rates of a transcript."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby

from .tokens import Metrics


def edit_distance(reference: Sequence[Hashable], guess: Sequence[Hashable]) -> int:
    costs = list(range(len(guess) + 1))
    for row, wanted in enumerate(reference, 1):
        above, costs = costs, [row]
        for column, given in enumerate(guess):
            costs.append(min(above[column] + (wanted != given), above[column + 1] + 1, costs[-1] + 1))
    return costs[-1]


def error_rates(pairs: Iterable[tuple[list[int], list[int]]], space: int) -> Metrics:
    """Of (reference, guess) pairs of symbols, in which `space` ends a word."""

    def words(symbols: list[int]) -> list[tuple[int, ...]]:
        return [
            tuple(run) for is_space, run in groupby(symbols, lambda symbol: symbol == space) if not is_space
        ]

    def rate(units: Sequence[tuple[Sequence[Hashable], Sequence[Hashable]]]) -> tuple[float, float]:
        return sum(edit_distance(*pair) for pair in units), sum(len(reference) for reference, _ in units)

    pairs = list(pairs)
    return {
        "character_error_rate": rate(pairs),
        "word_error_rate": rate([(words(reference), words(guess)) for reference, guess in pairs]),
    }
