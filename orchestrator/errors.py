"""Exit codes, and the error that means "the machinery failed", beside the recipes' InputError."""

FINISHED, FAILED, BAD_INPUT, NOT_STABLE, INTERRUPTED = 0, 1, 2, 3, 130


class MachineryError(Exception):
    """Shown as its message alone, with exit code 1."""
