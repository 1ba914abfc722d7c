"""Finds the precision and memory set-up that trains a model stably and cheapest.

`apply_plan` is the whole Python API. Every submodule is private, and may change in any release.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .fixing.plans import apply_plan

__version__ = "0.1.0"
__all__ = ["apply_plan"]


def __getattr__(name: str) -> Any:
    if name == "apply_plan":  # on demand, as it imports torch
        from .fixing.plans import apply_plan

        return apply_plan
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
