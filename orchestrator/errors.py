"""The errors that every layer may raise, and the exit codes that they become."""

from collections.abc import Iterable
from difflib import get_close_matches

from .redaction import hidden

FINISHED, FAILED, BAD_INPUT, NOT_STABLE, INTERRUPTED = 0, 1, 2, 3, 130


class OrchestrateError(Exception):
    """The base of every error that Orchestrate raises on purpose. Its message is all that a user sees."""

    exit_code = FAILED

    def __init__(self, message: str | None = "") -> None:
        super().__init__(hidden(message))


class InputError(OrchestrateError):
    """Bad usage, config or data."""

    exit_code = BAD_INPUT


class MachineryError(OrchestrateError):
    """A cluster, a disk or a process failed, and not the user's input."""


class CannotRun(OrchestrateError):
    """The set-up does not exist here. The trial is skipped, and nothing else runs in its place."""


def suggestion(given: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or else all of them."""
    choices = sorted(known)
    nearest = get_close_matches(given.lower(), choices, n=1)
    return f'Did you mean "{nearest[0]}"?' if nearest else f"Choose from {', '.join(choices)}."
