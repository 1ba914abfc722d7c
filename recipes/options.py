"""Typed reads of a recipe's options, with an error that names the key."""

from collections.abc import Collection
from typing import Any

from ..errors import InputError, suggestion
from .config import Config


def lookup(config: Config, key: str, default: Any = None) -> Any:
    """The value of a dotted key, or `default` where it is missing or null."""
    value: Any = config
    for part in key.split("."):
        value = value.get(part) if isinstance(value, Config) else None
    return default if value is None else value


def text(config: Config, key: str) -> str | None:
    value = lookup(config, key)
    return None if value is None else str(value)


def choice(config: Config, key: str, choices: Collection[str], default: str) -> str:
    value = str(lookup(config, key, default))
    if value not in choices:
        raise InputError(f'{key}: "{value}" is unknown. {suggestion(value, choices)}')
    return value


def flag(config: Config, key: str, default: bool) -> bool:
    value = lookup(config, key, default)
    if not isinstance(value, bool):
        raise InputError(f"{key} must be true or false, not {value!r}.")
    return value


def optional_flag(config: Config, key: str) -> bool | None:
    return None if lookup(config, key) is None else flag(config, key, False)


def count(config: Config, key: str, default: int, least: int = 1) -> int:
    value = lookup(config, key, default)
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InputError(f"{key} must be a whole number of at least {least}, not {value!r}.")
    return value


def optional_count(config: Config, key: str, least: int = 1) -> int | None:
    return None if lookup(config, key) is None else count(config, key, least, least)


def number(config: Config, key: str, default: float, most: float = float("inf")) -> float:
    value = lookup(config, key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most:
        bounds = "of at least 0" if most == float("inf") else f"from 0 to {most:g}"
        raise InputError(f"{key} must be a number {bounds}, not {value!r}.")
    return float(value)


def share(config: Config, key: str, default: float) -> float:
    return number(config, key, default, most=1)
