"""Nested mappings to and from dotted keys."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

Point = dict[str, Any]  # of the grid: one value for each dotted key


def section(point: Point, name: str) -> dict[str, Any]:
    return {key.removeprefix(f"{name}."): value for key, value in point.items() if key.startswith(f"{name}.")}


def flatten(
    mapping: Mapping[Any, Any], prefix: str = "", is_whole: Callable[[str, Any], bool] = lambda *_: False
) -> Iterator[tuple[str, Any]]:
    """`is_whole` takes a key and its mapping, and says whether that is one value."""
    for key, value in mapping.items():
        if isinstance(value, Mapping) and not is_whole(f"{prefix}{key}", value):
            yield from flatten(value, f"{prefix}{key}.", is_whole)
        else:
            yield f"{prefix}{key}", value


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key in sorted(flat):
        *sections, last = key.split(".")
        level = nested
        for section in sections:
            if not isinstance(level.get(section), dict):
                level[section] = {}
            level = level[section]
        level[last] = flat[key]
    return nested
