"""Small marks of a run's steps, by which two runs are compared."""

from dataclasses import dataclass


@dataclass
class Marks:
    pass
