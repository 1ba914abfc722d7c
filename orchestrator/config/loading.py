"""Reads a config and its overrides into a sweep whose trials have no ids yet."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from .. import redaction
from ..definitions import Resources, Sweep, Tracking, Trial
from ..errors import InputError
from ..recipes import catalog
from . import files, grid, keys, paths, specs
from .axes import COMMAND_LINE, Axes, Rule
from .dotted import Point, section
from .gpus import read_gpu
from .presets import read_preset
from .sources import sources_of

CHECKED_MODES = ["fp32", "bf16-mixed", "fp16-mixed"]


def load_sweep(config: str, overrides: Sequence[str], local: bool = True) -> Sweep:
    """Unless `local`, an absolute path that is not here may be one on the cluster."""
    path = files.find_config(config)
    axes = Axes(config)
    axes.read(files.read_yaml(path, config))
    folders = [] if path.parent == files.SHIPPED else [path.absolute().parent]
    return _sweep(path.stem, axes, overrides, folders, local)


def load_check(
    recipe: str, overrides: Sequence[str], local: bool = True, settings: Mapping[str, Any] | None = None
) -> Sweep:
    """`settings` are overrides that need no parsing."""
    axes = Axes(COMMAND_LINE, {"recipe": [recipe], "precision": list(CHECKED_MODES)}, overridden={"recipe"})
    axes.assign(settings or {})
    return _of_recipe(recipe, axes, overrides, local)


def load_recipe_grid(recipe: str, overrides: Sequence[str], usual: Rule, excluded: list[Rule]) -> Sweep:
    """The grid of the `usual` values, for each key that the overrides do not set."""
    axes = Axes(COMMAND_LINE, {"recipe": [recipe], **usual}, overridden={"recipe"}, exclude=excluded)
    return _of_recipe(recipe, axes, overrides, local=True)


def _of_recipe(recipe: str, axes: Axes, overrides: Sequence[str], local: bool) -> Sweep:
    name = Path(catalog.split_object(recipe.removeprefix(catalog.HUB_PREFIX))[0]).name.removesuffix(".py")
    return _sweep(f"check-{name}", axes, overrides, [], local)


def tracking_with(stored: Tracking, overrides: Sequence[str]) -> Tracking:
    axes = merged(Axes(), overrides)
    for key in axes.values:
        if not key.startswith("wandb."):
            raise InputError(f"{key}: only wandb.* keys apply here.")
    return replace(stored, **section({key: values[0] for key, values in axes.values.items()}, "wandb"))


def merged(axes: Axes, overrides: Sequence[str]) -> Axes:
    redaction.learn(list(overrides))
    for override in overrides:
        axes.override(override)
    redaction.learn(axes.values)
    axes.check()
    return axes


def _sweep(name: str, axes: Axes, overrides: Sequence[str], folders: list[Path], local: bool) -> Sweep:
    sources_of.cache_clear()  # a process that runs several sweeps must see the edits between them
    if "recipe" not in merged(axes, overrides).values:
        raise InputError(f"{axes.source} names no recipe. Add sweep.recipe, or pass recipe=NAME.")
    points = grid.points(axes, folders)
    first, gpu = points[0], None
    if first.get("gpu"):
        with axes.blaming("gpu"):
            gpu = read_gpu(first["gpu"], [Path.cwd()] if "gpu" in axes.overridden else [*folders, Path.cwd()])
    if gpu is None and first.get("gpu_hour_price") is not None:
        raise InputError("gpu_hour_price needs a gpu to predict for, as in gpu=h100.")
    return Sweep(
        name,
        _trials(axes, points, folders, local),
        str(Path.cwd()),
        Resources(**section(first, "resources")),
        Tracking(**section(first, "wandb")),
        first.get("memory") or (gpu.memory if gpu else None),
        first.get("pip", []),
        twins=first.get("twins", True),
        gpu=gpu,
        gpu_hour_price=first.get("gpu_hour_price"),
        search=first.get("search", "grid"),
        accept=first.get("accept", []),
    )


def _trials(axes: Axes, points: list[Point], folders: list[Path], local: bool) -> list[Trial]:
    @cache
    def located(key: str, value: str) -> Any:
        """A path in a config is looked for beside it first; one on the command line, only from here."""
        places = [Path.cwd()] if key in axes.overridden else [*folders, Path.cwd()]
        with axes.blaming(key):
            if key == "wrap":
                return read_preset(value, folders)
            if key == "recipe":
                return paths.locate_recipe(value, places, local or not points[0].get("pip"))
            return paths.locate_input(key, value, places, local)

    varied = axes.swept | {key for rule in axes.include for key in rule}
    shown = varied | {key for key in axes.values if key.startswith("wrap.")}
    shown = {key for key in shown if not keys.is_sweep_wide(key)}
    force_lr = "train.lr" in axes.overridden | varied
    trials, idle_everywhere = [], set(axes.overridden) - set(specs.PLAN_KEYS)
    for point in points:
        path_keys = ("recipe", *paths.INPUT_KEYS, *paths.WEIGHT_KEYS)
        absolute = {key: located(key, point[key]) for key in path_keys if isinstance(point.get(key), str)}
        trial, idle = specs.trial_at(point, located("wrap", point["wrap"]), absolute, shown, force_lr)
        trials.append(trial)
        idle_everywhere &= idle
    for key in sorted(idle_everywhere):
        needs = "a mode that scales its loss" if key in specs.SCALER_KEYS else "a wrap that it applies to"
        raise InputError(f"{key}: no trial reads this key, as none has {needs}. See docs/config.md.")
    if all(catalog.is_ours(trial.spec.recipe) for trial in trials):
        for key in sorted(key for key in axes.values if key.startswith("train.") and key not in keys.KEYS):
            with axes.blaming(key):
                raise keys.unknown(key)
    return trials
