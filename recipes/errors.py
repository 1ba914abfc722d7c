"""The one error that means "the user's input is wrong", and the wording shared by its messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """Bad usage, config or data. Shown as its message alone, with exit code 2."""


def suggestion(given: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or else all of them."""
    choices = sorted(known)
    nearest = get_close_matches(given.lower(), choices, n=1)
    return f'Did you mean "{nearest[0]}"?' if nearest else f"Choose from {', '.join(choices)}."
