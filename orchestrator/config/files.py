"""Finds and reads YAML configs and wrap presets."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import yaml
from omegaconf import OmegaConf

from .. import temporary
from ..errors import InputError, suggestion

SHIPPED = Path(__file__).parent.parent / "conf"
_SUFFIXES = (".yaml", ".yml")
_LARGEST = 2**20
_DEEPEST, _MOST_VALUES = 32, 100_000
_load = OmegaConf.load


def find_config(name: str) -> Path:
    """The user's file if there is one; else `conf/amp.yaml`, `amp.yaml` or `amp` means ours."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    shipped = {file.stem: file for file in SHIPPED.glob("*.yaml")}
    if path.parent in (Path(), Path("conf")) and path.suffix in ("", *_SUFFIXES) and path.stem in shipped:
        return shipped[path.stem]
    nearby = [str(file) for suffix in _SUFFIXES for file in path.parent.glob(f"*{suffix}")]
    hint = suggestion(name, {*nearby, *(f"conf/{stem}.yaml" for stem in shipped)})
    raise InputError(f"{name}: no such config file. {hint}")


def read_yaml(path: Path, shown: str) -> dict[str, Any]:
    try:
        if path.stat().st_size > _LARGEST:
            raise ValueError("it is over 1 MB.")
        with path.open("rb") as file:  # as bytes, so that YAML reads the byte order mark
            content: Any = OmegaConf.to_container(_load_within_limits(file))
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{shown}{line}: not valid YAML: {error.problem}.") from None
    except Exception as error:  # each of YAML's tags, such as !!int, raises its own
        raise InputError(f"{shown} cannot be read as a config: {first_line(error)}") from None
    if not isinstance(content, dict):
        raise InputError(f"{shown} must hold keys and values, such as `sweep:` and `train:`.")
    return _composed(content, path, shown) if "defaults" in content else content


def first_line(error: BaseException) -> str:
    """Hydra may raise an error with no words, from one that has them."""
    if not str(error).strip() and error.__cause__:
        return first_line(error.__cause__)
    return str(error).strip().partition("\n")[0] or "it holds a value of the wrong type."


def _load_within_limits(file: IO[Any]) -> Any:
    """Measures the document first, with its aliases expanded, as loading it would expand them for real."""
    anchored: dict[str, tuple[int, int]] = {}  # the number of values and the depth of each finished anchor
    enclosing: list[_Collection] = [_Collection(None, 0)]
    values = 0
    for event in yaml.parse(file):
        size, depth = 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            enclosing.append(_Collection(event.anchor, values))
            size = 1
        elif isinstance(event, yaml.CollectionEndEvent):
            ended = enclosing.pop()
            depth = ended.depth + 1
            anchored[ended.anchor or ""] = (values - ended.values_before, depth)
        elif isinstance(event, yaml.AliasEvent):
            if any(outer.anchor == event.anchor for outer in enclosing):
                raise yaml.YAMLError(f"the alias *{event.anchor} is inside what it stands for.")
            size, depth = anchored.get(event.anchor or "", (1, 0))
        elif isinstance(event, yaml.ScalarEvent):
            size = 1
        values += size
        enclosing[-1].depth = max(enclosing[-1].depth, depth)
        if len(enclosing) + depth > _DEEPEST:
            raise yaml.YAMLError(f"it is nested more than {_DEEPEST} levels deep.")
        if values > _MOST_VALUES:
            raise yaml.YAMLError(f"with its aliases expanded, it has over {_MOST_VALUES:,} values.")
    file.seek(0)
    return _load(file)


@dataclass
class _Collection:
    anchor: str | None
    values_before: int
    depth: int = 0  # of what it holds


def _composed(content: dict[str, Any], path: Path, shown: str) -> dict[str, Any]:
    """Hydra's `defaults:` list, over the files beside the config and ours."""
    from hydra import compose, initialize_config_dir

    defaults = [] if content["defaults"] is None else content["defaults"]
    if not isinstance(defaults, list) or not all(isinstance(entry, str | dict) for entry in defaults):
        raise InputError(f"{shown}: defaults: {defaults!r} is not a list of configs to build on, as [amp].")
    places = [f"file://{path.resolve().parent}", f"file://{SHIPPED}"]
    if path.stem in defaults or path.name in defaults:
        places.reverse()  # a user's amp.yaml that builds on `amp` means ours, not itself
    defaults = defaults if "_self_" in defaults else [*defaults, "_self_"]
    primary = content | {"defaults": defaults, "hydra": {"searchpath": places}}
    with tempfile.TemporaryDirectory() as folder:  # under a name of ours, as Hydra finds no .yml
        try:
            Path(folder, "_primary.yaml").write_text(json.dumps(primary))
            with (
                initialize_config_dir(folder, version_base=None),
                temporary.attribute(OmegaConf, "load", _load_within_limits),
            ):
                composed: Any = OmegaConf.to_container(compose("_primary"))
        except Exception as error:  # Hydra checks the types in a list of defaults by assertions
            raise InputError(f"{shown}: defaults: {first_line(error)}") from None
    return composed


def find_preset(name: str, folders: list[Path]) -> Path:
    """A path, or a name in `wrap/` beside the config, or one of ours."""
    if name.lower().endswith(_SUFFIXES):
        candidates = [folder / Path(name).expanduser() for folder in folders]
    else:
        candidates = [folder / "wrap" / f"{name}{suffix}" for folder in folders for suffix in _SUFFIXES]
        candidates.append(SHIPPED / "wrap" / f"{name.lower().replace('_', '-')}.yaml")
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    known = {file.stem for folder in (*folders, SHIPPED) for file in folder.glob("wrap/*.y*ml")}
    raise InputError(f'There is no wrap preset "{name}". {suggestion(name, known)}')
