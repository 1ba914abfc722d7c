"""The words that decide things. They are stored as plain strings, to which they compare equal."""

from enum import StrEnum, auto


class Verdict(StrEnum):
    STABLE = auto()
    DEGRADED = auto()
    BROKEN = auto()
    INCONCLUSIVE = auto()
    SKIPPED = auto()
    ERROR = auto()


class Kind(StrEnum):
    """Of a fault. docs/verdicts.md says what each means."""

    OVERFLOW = auto()
    NONFINITE = auto()
    DTYPE_MISMATCH = auto()
    UNSUPPORTED_OP = auto()
    UNDERFLOW = auto()
    DRIFT = auto()
    STALLED = auto()
    DIVERGED = auto()
    RECOMPUTE_MISMATCH = auto()
    SHARD_MISMATCH = auto()
    OUT_OF_MEMORY = auto()


class Mistake(StrEnum):
    """The kind of a finding, which fp32 shares. docs/findings.md says what each means."""

    ACCUMULATION = auto()
    STALE_GRADIENT = auto()
    UNTRAINED = auto()
    SCALED_CLIP = auto()
    SCHEDULE = auto()
    EVAL_MODE = auto()
    UNSYNCED = auto()
    SAME_DATA = auto()
    RECOMPUTE = auto()
    FUTURE = auto()
    PADDING = auto()
    PACKING = auto()
    ROWS = auto()
    OBJECTIVE = auto()


SEEN_BY_REPLAY = (Mistake.FUTURE, Mistake.PADDING, Mistake.PACKING, Mistake.ROWS, Mistake.OBJECTIVE)


class Severity(StrEnum):
    FAULT = auto()  # no author would mean it
    NOTE = auto()  # some do


class Phase(StrEnum):
    FORWARD = auto()
    BACKWARD = auto()
    OPTIMIZER = auto()


class Status(StrEnum):
    """How a run's measuring ended."""

    FINISHED = auto()
    FAILED = auto()  # at its fault
    SKIPPED = auto()
    ERROR = auto()


class State(StrEnum):
    """Of a check."""

    PASSED = auto()
    FAILED = auto()
    SKIPPED = auto()


class Ended(StrEnum):
    """Of a watched run."""

    FINISHED = auto()
    RUNNING = auto()
    RAISED = auto()
    STOPPED = auto()  # by us
    LOST = auto()  # its process is gone


class OnFault(StrEnum):
    CONTINUE = auto()
    STOP = auto()
    HEAL = auto()
