"""Expands the axes into points: one value for each key."""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from ..errors import InputError
from .axes import Axes, Rule
from .dotted import Point
from .overrides import MOST_TRIALS
from .presets import read_preset
from .specs import in_effect

DEFAULTS: Point = {"precision": "fp32", "wrap": "none", "seed": 0, "fp32_modules": [], "cast_modules": []}
_ORDER = ("recipe", "wrap", "world_size", "precision")


def points(axes: Axes, folders: Sequence[Path] = ()) -> list[Point]:
    """`folders` may hold wrap presets."""
    grids = [_dimensions(axes, {}), *(_dimensions(axes, rule) for rule in axes.include)]
    count = sum(math.prod(map(len, grid)) for grid in grids)
    if count > MOST_TRIALS:
        sizes = " x ".join(f"{len(rows):,} {'+'.join(rows[0])}" for rows in grids[0] if len(rows) > 1)
        raise InputError(f"The grid has {count:,} trials ({sizes}), and a sweep may have {MOST_TRIALS:,}.")
    found = list(_expanded(grids[0]))
    if axes.exclude:
        found = _not_excluded(found, axes, folders)
    found += [point for grid in grids[1:] for point in _expanded(grid)]
    if not found:
        raise InputError(f"{axes.source}: sweep.exclude leaves no trial.")
    return found


def _dimensions(axes: Axes, fixed: Rule) -> list[list[Point]]:
    """An included trial fixes some keys, and runs through the values of the others."""
    values = axes.values | fixed
    groups = [free for group in axes.zipped if (free := [key for key in group if key not in fixed])]
    groups += [[key] for key in values if not any(key in group for group in groups)]
    groups.sort(key=lambda group: _ORDER.index(group[0]) if group[0] in _ORDER else len(_ORDER))
    dimensions = []
    for group in groups:
        rows = (
            dict(zip(group, row, strict=True)) for row in zip(*(values[key] for key in group), strict=True)
        )
        dimensions.append(list({json.dumps(row, default=str): row for row in rows}.values()))
    return dimensions


def _expanded(dimensions: list[list[Point]]) -> Iterator[Point]:
    for rows in product(*dimensions):
        yield DEFAULTS | {key: value for row in rows for key, value in row.items()}


def _not_excluded(grid: list[Point], axes: Axes, folders: Sequence[Path]) -> list[Point]:
    with axes.blaming("wrap"):
        presets = {name: read_preset(name, folders) for name in dict.fromkeys(p["wrap"] for p in grid)}
    pairs = [(point, in_effect(point, presets[point["wrap"]])) for point in grid]
    known = {key for pair in pairs for values in pair for key in values}
    for key in sorted({key for rule in axes.exclude for key in rule} - known):
        raise InputError(f"{axes.source}: sweep.exclude: {key} is not set, so it can exclude nothing.")
    return [pair[0] for pair in pairs if not any(_matches(rule, *pair) for rule in axes.exclude)]


def _matches(rule: Rule, written: Point, effective: Point) -> bool:
    return all(
        written.get(key) in values or (key in effective and effective[key] in values)
        for key, values in rule.items()
    )
