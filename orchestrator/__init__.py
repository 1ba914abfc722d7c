"""Finds the precision and memory set-up that trains a model stably and cheapest.

The names in `__all__` and two callbacks are the whole Python API. Every submodule is private, and may change
in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import OrchestrateError

if TYPE_CHECKING:
    from .api import check, load, sweep
    from .fixing.plans import apply_plan
    from .reports.objects import Report
    from .watching.in_process import watch
    from .workers.precision.rounding_optimizers import AdamWKahan, AdamWStochastic

__version__ = "0.2.0"
__all__ = [
    "AdamWKahan",
    "AdamWStochastic",
    "OrchestrateError",
    "Report",
    "apply_plan",
    "check",
    "load",
    "sweep",
    "watch",
]

# Each is imported when it is first used, so that a user needs only the libraries of what she uses.
_HOMES = {
    "check": ".api",
    "load": ".api",
    "sweep": ".api",
    "Report": ".reports.objects",
    "apply_plan": ".fixing.plans",
    "watch": ".watching.in_process",
    # These two are not in `__all__`, or `import *` would import transformers and Lightning.
    "TrainerCallback": ".watching.for_trainer",
    "LightningCallback": ".watching.for_lightning",
    "AdamWKahan": ".workers.precision.rounding_optimizers",
    "AdamWStochastic": ".workers.precision.rounding_optimizers",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
