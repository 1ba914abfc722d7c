"""The `config` argument of a recipe's functions. It notes what is read, so a misspelt key is caught."""

from collections.abc import Iterator, Mapping
from typing import Any


class Config(Mapping[str, Any]):
    """Read as `config.model.width`, `config["model"]["width"]` or `config.model.get("width", 64)`."""

    def __init__(self, values: Mapping[str, Any], _prefix: str = "", _read: set[str] | None = None) -> None:
        self._values = values
        self._prefix = _prefix
        self._read = set() if _read is None else _read

    def __getitem__(self, key: str) -> Any:
        path = f"{self._prefix}{key}"
        self._read.add(path)
        value = self._values[key]
        return Config(value, f"{path}.", self._read) if isinstance(value, Mapping) else value

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):
            raise AttributeError(key)
        try:
            return self[key]
        except KeyError:
            raise AttributeError(f"{self._prefix}{key} is not set") from None

    def get(self, key: str, default: Any = None) -> Any:
        """The value, or `default` where the key is missing or null."""
        value = super().get(key)
        return default if value is None else value

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


def keys_read(config: Config) -> set[str]:
    """The dotted keys that were asked for so far, whether they were set or not."""
    return set(config._read)
