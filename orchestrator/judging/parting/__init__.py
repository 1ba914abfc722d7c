"""Where two runs part, from their fingerprints. docs/compare.md gives the rules."""

from .differences import Difference, Parting
from .walk import parting_of

__all__ = ["Difference", "Parting", "parting_of"]
