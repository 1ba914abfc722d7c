"""The learning rate of each applied update. A step that the scaler skips does not count."""

import math
import warnings

from torch.optim import Optimizer

from ...recipes.loader import Recipe
from ..schema.spec import DEFAULT_STEPS, Train


def lr_factor(train: Train, update: int) -> float:
    warmup = train.warmup_steps
    if update < warmup:
        return (update + 1) / warmup
    if train.schedule == "cosine":
        progress = (update - warmup) / max(1, (train.step_limit or DEFAULT_STEPS) - warmup)
        return 0.5 * (1 + math.cos(math.pi * min(progress, 1.0)))
    if train.schedule == "inverse_sqrt":
        return math.sqrt(max(warmup, 1) / (update + 1))
    return 1.0


def replaces_the_recipes(train: Train) -> bool:
    return (train.schedule, train.warmup_steps) != (Train.schedule, Train.warmup_steps)


class Schedule:
    """Follows `train.schedule` and `train.warmup_steps` where either is set, and else the recipe's own."""

    def __init__(self, recipe: Recipe, train: Train, optimizers: list[Optimizer]) -> None:
        self._script, self._train = recipe.script, train
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._base_rates = [float(group["lr"]) for group in self._groups]
        for group, rate in zip(self._groups, self._base_rates, strict=True):
            group["initial_lr"] = rate
        self._schedulers = [] if replaces_the_recipes(train) else recipe.schedulers(optimizers)

    def rates(self, update: int) -> list[float]:
        """Each group's rate, where `update` is the next one."""
        if self._schedulers:
            return [float(group["lr"]) for group in self._groups]
        if replaces_the_recipes(self._train):
            return [rate * lr_factor(self._train, update) for rate in self._base_rates]
        factors = self._script.lr_factors(update) if self._script else [1.0] * len(self._base_rates)
        return [rate * factor for rate, factor in zip(self._base_rates, factors, strict=True)]

    def before_update(self, update: int) -> None:
        for group, rate in zip(self._groups, self.rates(update), strict=True):
            group["lr"] = rate
        if self._script and not replaces_the_recipes(self._train):
            for group, numbers in zip(self._groups, self._script.scheduled(update), strict=True):
                group.update(numbers)

    def after_update(self) -> None:
        for scheduler in self._schedulers:
            scheduler.step()

    def catch_up(self, updates: int) -> None:
        """For a resumed run. A scheduler's state may hold code, so it is stepped again and not stored."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*lr_scheduler.step")  # that the optimizer has not stepped
            for _ in range(updates):
                self.after_update()
