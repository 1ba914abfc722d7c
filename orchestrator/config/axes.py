"""A config file and its overrides, merged into one checked list of values for each key."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..errors import InputError
from . import keys
from .dotted import nest
from .files import first_line
from .overrides import parse_override

Rule = dict[str, list[Any]]  # of include or exclude: the values that each key may have
COMMAND_LINE = "the command line"
_VERBATIM = ("script.args",)  # a script may have its own use for ${...}
_RULES = ("exclude", "include")


@dataclass
class Axes:
    source: str = COMMAND_LINE  # the config's name, for messages
    values: dict[str, list[Any]] = field(default_factory=dict)
    swept: set[str] = field(default_factory=set)  # listed under `sweep:`, or given several values
    overridden: set[str] = field(default_factory=set)
    zipped: list[list[str]] = field(default_factory=list)
    exclude: list[Rule] = field(default_factory=list)
    include: list[Rule] = field(default_factory=list)

    @contextmanager
    def blaming(self, key: str, section: str = "") -> Iterator[None]:
        """Puts the file and the key in front of an error."""
        try:
            yield
        except (InputError, OSError, RuntimeError) as error:  # a path may be shut, too long, or ~nobody's
            section = section or ("sweep." if key in self.swept else "")
            place = key if key in self.overridden else f"{self.source}: {section}{key}"
            raise InputError(f"{place}: {error}") from None

    def read(self, content: Mapping[str, Any]) -> None:
        content = dict(content)
        sweep = content.pop("sweep", None)
        if sweep is None or sweep == []:
            sweep = {}
        if not isinstance(sweep, dict):
            raise InputError(f"{self.source}: sweep: must hold a list of values for each key.")
        for key, value in keys.entries(content):
            if value is not None or key not in keys.SECTIONS:
                self._set(key, _listed(key, value, under_sweep=False))
        for key, value in keys.entries({k: v for k, v in sweep.items() if k not in (*_RULES, "zip")}):
            self.swept.add(key)
            self._set(
                key, [] if value is None and key != "data.path" else _listed(key, value, under_sweep=True)
            )
        self._read_zip(sweep.get("zip"))
        self.exclude, self.include = (self._rules(name, sweep.get(name)) for name in _RULES)

    def override(self, text: str) -> None:
        parsed = parse_override(text)
        values = parsed.values
        if parsed.key in (*_RULES, "zip"):
            given = values[0] if values else None  # `~key` and null both clear it
            if parsed.key == "zip":
                self.zipped = []
                self._read_zip(given)
            else:
                setattr(self, parsed.key, self._rules(parsed.key, given))
        elif not values:
            if self.values.pop(parsed.key, None) is None:
                raise InputError(f"{text}: the config does not set {parsed.key}.")
        elif len(values) == 1:
            self.assign({parsed.key: values[0]})
        else:
            self.overridden.add(parsed.key)
            self._set(parsed.key, values)

    def assign(self, settings: Mapping[str, Any]) -> None:
        """Overrides keys with values that need no parsing."""
        for key, value in keys.entries(settings):
            self.overridden.add(key)
            self._set(key, _listed(key, value, under_sweep=False))

    def check(self) -> None:
        """Resolves `${...}` and checks each value. Call it once, after the last override."""
        scope = nest({key: values[0] for key, values in self.values.items() if len(values) == 1})
        for key, values in self.values.items():
            with self.blaming(key):
                check = keys.check_of(key)
                if not values:
                    raise InputError("the axis is empty. List at least one value.")
                self.values[key] = [
                    check(value if key in _VERBATIM else _resolved(value, scope)) for value in values
                ]
                if len(values) > 1 and keys.is_sweep_wide(key):
                    raise InputError("it holds for the whole sweep, so it cannot be an axis.")
        self.zipped = [self._still_zipped(group) for group in self.zipped]
        # Narrowing an axis on the command line narrows the included trials too.
        self.include = [
            rule
            for rule in self.include
            if all(any(v in self.values[key] for v in rule[key]) for key in rule if key in self.overridden)
        ]

    def _set(self, key: str, values: list[Any]) -> None:
        self.values[key] = values
        if len(values) > 1:
            self.swept.add(key)

    def _read_zip(self, given: Any) -> None:
        is_one_group = isinstance(given, list) and given and isinstance(given[0], str)
        for group in [given] if is_one_group else _items(given):
            if isinstance(group, dict):
                columns = dict(keys.entries(group))
                for key, value in columns.items():
                    self._set(key, _listed(key, value, under_sweep=True))
                group = list(columns)
            if not isinstance(group, list) or not all(isinstance(key, str) for key in group):
                raise InputError(f"{self.source}: sweep.zip: list the axes that move together, as [[a, b]].")
            self.zipped.append(group)

    def _still_zipped(self, group: list[str]) -> list[str]:
        for key in group:
            if key not in self.values or sum(other.count(key) for other in self.zipped) > 1:
                problem = "is not an axis" if key not in self.values else "is zipped twice"
                raise InputError(f"{self.source}: sweep.zip: {key} {problem}.")
        group = [key for key in group if key not in self.overridden or len(self.values[key]) > 1]
        if len({len(self.values[key]) for key in group}) > 1:
            lengths = ", ".join(f"{key} has {len(self.values[key])}" for key in group)
            raise InputError(
                f"{self.source}: sweep.zip: zipped axes need equally many values, but {lengths}."
            )
        return group

    def _rules(self, name: str, given: Any) -> list[Rule]:
        rules = []
        for entry in _items(given):
            if not isinstance(entry, dict) or not entry:
                raise InputError(f"{self.source}: sweep.{name}: each entry needs keys, as {{recipe: xlnet}}.")
            rule = {}
            for key, value in keys.entries(entry):
                with self.blaming(key, f"sweep.{name}: "):
                    if keys.is_sweep_wide(key):
                        raise InputError("it holds for the whole sweep.")
                    rule[key] = list(map(keys.check_of(key), _listed(key, value, under_sweep=False)))
            rules.append(rule)
        return rules


def _items(given: Any) -> list[Any]:
    if given is None or given == {}:
        return []
    return given if isinstance(given, list) else [given]


def _listed(key: str, value: Any, under_sweep: bool) -> list[Any]:
    """A key whose value is itself a list is an axis only as a list of lists."""
    if not isinstance(value, list):
        return [value]
    if value and all(isinstance(item, list) for item in value):
        return value
    return [value] if key in keys.LIST_KEYS or (keys.holds_a_list(key) and not under_sweep) else value


def _resolved(value: Any, scope: dict[str, Any]) -> Any:
    if "${" not in json.dumps(value, default=str):
        return value
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        config = OmegaConf.create(scope | {"_value": {"is": value}})
        resolved: Any = OmegaConf.to_container(config["_value"], resolve=True)
    except OmegaConfBaseException as error:
        raise InputError(first_line(error)) from None
    return resolved["is"]
