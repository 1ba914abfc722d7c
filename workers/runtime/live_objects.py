"""Finds what a program made before anyone watched it."""

import gc
import weakref
from typing import Any, TypeVar

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

T = TypeVar("T")

_schedulers: weakref.WeakKeyDictionary[Optimizer, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def instances_of(kind: type[T]) -> list[T]:
    """It goes through the whole heap, so it is for once in a run. `isinstance` would wake lazy proxies."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def scheduler_of(optimizer: Optimizer) -> Any:
    """The outermost, which may hold the optimizer inside a framework's wrapper."""
    if not any("initial_lr" in group for group in optimizer.param_groups):
        return None
    if optimizer in _schedulers and (known := _schedulers[optimizer]()):
        return known
    built = [each for each in instances_of(LRScheduler) if "optimizer" in vars(each)]
    own = [each for each in built if each.optimizer.param_groups[0] is optimizer.param_groups[0]]
    inner = {id(member) for each in own for member in getattr(each, "_schedulers", ())}
    counting = [
        each for each in own if hasattr(each, "last_epoch") and not isinstance(each, ReduceLROnPlateau)
    ]
    if found := min(counting, key=lambda each: id(each) in inner, default=None):
        _schedulers[optimizer] = weakref.ref(found)
    return found
