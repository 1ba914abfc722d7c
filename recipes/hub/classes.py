"""Ties the labels in the data to the outputs of a classifier, and resizes its head where they differ."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from ...errors import InputError
from ..data.corpus import quoted
from ..data.files.columns import plain

CLASSES_SHOWN = 5


class Classes:
    """Changes `model_config` if the model's own classes cannot be those of the data."""

    def __init__(
        self, labels: Sequence[str], declared: Sequence[str], model_config: Any, is_built_in: bool
    ) -> None:
        """`declared` are the classes that the data set lists, in its own order."""
        self._config = model_config
        spellings = {_key(label): _canonical(label) for label in sorted(set(labels))}
        names = list(declared) or sorted(spellings.values(), key=_in_order)
        size, numbers = model_config.num_labels, [_number(name) for name in names]
        own = {_key(str(name)): int(index) for index, name in model_config.id2label.items()}
        self._ids: dict[str, int] | None
        if is_built_in:
            self._ids = {_key(name): index % max(size, 2) for index, name in enumerate(names)}
        elif len(spellings) < 2:
            raise InputError(
                f"Every example that was read has the label {quoted(labels[0])}, and a classifier needs two. "
                "Name the column in data.label_column, or shuffle the data if it is sorted by label."
            )
        elif None not in numbers and (size == 1 or any(number % 1 for number in filter(None, numbers))):
            self._ids = None
            model_config.num_labels, model_config.problem_type = 1, "regression"
        elif size > 1 and all(_key(name) in own for name in names):
            self._ids = own
        elif all(number is not None and 0 <= number < size for number in numbers):
            self._ids = {str(index): index for index in range(size)}
        else:
            self._ids = {_key(name): index for index, name in enumerate(names)}
            model_config.id2label = dict(enumerate(names))
            model_config.label2id = {name: index for index, name in enumerate(names)}
            model_config.problem_type = None
        self._names = names
        self.is_resized = model_config.num_labels != size

    def targets(self, labels: Sequence[str]) -> torch.Tensor:
        """Class numbers; or floats, one a row for a score and one a class for independent classes."""
        values = torch.tensor([self._value(label) for label in labels])
        if self._config.num_labels == 1:
            return values.float()
        if self._config.problem_type == "multi_label_classification":
            return functional.one_hot(values, self._config.num_labels).float()
        return values

    def __str__(self) -> str:
        if self._config.num_labels == 1:
            return "Labels: scores, learnt by mean squared error"
        shown = ", ".join(f"{quoted(name)} is {self._value(name)}" for name in self._names[:CLASSES_SHOWN])
        more = ", ..." if len(self._names) > CLASSES_SHOWN else ""
        return f"Labels: {len(self._names)} in the data, for {self._config.num_labels} outputs: {shown}{more}"

    def _value(self, label: str) -> float:
        value = _number(label) if self._ids is None else self._ids.get(_key(label))
        if value is None:
            raise InputError(
                f"The label {quoted(label)} is unlike those of the rows that were read first. "
                "Correct it, or shuffle the data if it is sorted by label."
            )
        return value


def _number(label: str) -> float | None:
    try:
        number = float(label)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _canonical(label: str) -> str:
    """pandas writes class 1 as 1.0 once a column has had a gap."""
    number = _number(label)
    return str(int(number)) if number is not None and number.is_integer() else label


def _key(label: str) -> str:
    return _canonical(label) if _number(label) is not None else plain(label)


def _in_order(name: str) -> tuple[float, str]:
    return _number(name) or 0, name
