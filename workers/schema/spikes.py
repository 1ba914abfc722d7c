"""A jump or a collapse of the loss, and its cause."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Spike:
    step: int
