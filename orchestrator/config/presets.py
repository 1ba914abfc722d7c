"""Reads a wrap preset as config keys."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from . import files, keys
from .dotted import Point, flatten


def read_preset(name: str, folders: Sequence[Path]) -> Point:
    """Its keys may stand bare, as in ours, or under `wrap:`."""
    path, preset = files.find_preset(name, [*folders, Path.cwd()]), {}
    for given, value in flatten(files.read_yaml(path, path.name)):
        key = given if given == "world_size" or given.startswith("wrap.") else f"wrap.{given}"
        try:
            preset[key] = keys.check_of(key)(value)
        except InputError as error:
            raise InputError(f"{path.name}: {given}: {error}") from None
    return preset
