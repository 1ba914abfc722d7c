"""Dataclasses to and from strict JSON, where a non-finite number is "nan", "inf" or "-inf"."""

import dataclasses
import json
import math
import types
from collections.abc import Callable
from enum import StrEnum
from functools import cache, partial
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")


def plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, StrEnum):  # which a checkpoint could not hold
        return value.value
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, (list, tuple)):
        if value and isinstance(value[0], (float, int)) and _all_finite(value):
            return list(value)
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return plain(vars(value))
    return value


def _all_finite(values: Any) -> bool:
    try:
        return math.isfinite(sum(values))
    except (TypeError, OverflowError):
        return False


def dumps(value: Any, **options: Any) -> str:
    return json.dumps(plain(value), allow_nan=False, **options)


def parse(kind: type[T], data: Any, strict: bool = False) -> T:
    """Builds `kind` from JSON data, which an older or a newer release may have written.

    A missing field takes its default. An unknown one is passed over, or with `strict` is a KeyError.
    """
    return _parser(kind, strict)(data)  # type: ignore[arg-type]


@cache
def _parser(kind: Any, strict: bool) -> Callable[[Any], Any]:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is types.UnionType:
        present = _parser(arguments[0], strict)
        return present if present is _as_it_is else lambda data: None if data is None else present(data)
    if origin is list:
        item = _parser(arguments[0], strict)
        return list if item is _as_it_is else lambda data: list(map(item, data))
    if origin is dict:
        item = _parser(arguments[1], strict)
        return lambda data: {key: item(value) for key, value in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {name: _parser(hint, strict) for name, hint in get_type_hints(kind).items()}
        return partial(_record, kind, fields, strict)
    return float if kind is float else _as_it_is


def _as_it_is(data: Any) -> Any:
    return data


def _record(kind: type, fields: dict[str, Callable[[Any], Any]], strict: bool, data: dict[str, Any]) -> Any:
    values = {name: fields[name](value) for name, value in data.items() if strict or name in fields}
    if len(values) < len(fields):
        return kind(**values)
    record: Any = object.__new__(kind)  # a frozen dataclass's own __init__ takes several times as long
    vars(record).update(values)
    return record
