"""Names each trial by a hash of everything that decides its result, and gives it its fp32 twin."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from itertools import islice
from pathlib import Path
from typing import Any

from .. import __version__
from ..definitions import Machine, Sweep, Trial
from ..recipes import catalog
from ..store import INDEX, LOCK
from ..workers.schema import serial
from ..workers.schema.spec import Spec, Train, Wrap
from .paths import INPUT_KEYS, WEIGHT_KEYS
from .revisions import commit_of, hub_keys
from .sources import sources_of
from .specs import twin_of

_READ_WHOLE = 32 * 2**20  # past this many bytes, size and time of change stand for the content
_FILES_SEEN = 5000
_ID_LENGTH = 12
_PACKAGE = Path(__file__).parent.parent


def input_paths(spec: Spec) -> dict[str, str]:
    """The data and weights that a trial reads from disk, by config key."""
    sections = {"data": spec.data, "model": spec.model, "train": vars(spec.train)}
    found = {
        key: sections[key.partition(".")[0]].get(key.partition(".")[2]) for key in INPUT_KEYS + WEIGHT_KEYS
    }
    found["recipe"] = spec.recipe.removeprefix(catalog.HUB_PREFIX) if catalog.is_ours(spec.recipe) else None
    return {key: path for key, path in found.items() if isinstance(path, str) and path.startswith("/")}


def with_digests(sweep: Sweep) -> Sweep:
    """Adds a digest for each recipe and input that this machine can reach and has none yet."""
    digests, sources = dict(sweep.digests), dict(sweep.sources)
    for spec in (trial.spec for trial in sweep.trials):
        if spec.recipe not in digests:
            digests[spec.recipe] = _recipe_digest(spec.recipe, sweep.directory)
        if spec.recipe not in sources:
            sources[spec.recipe] = _source_digest(spec.recipe, sweep.directory)
        for path in input_paths(spec).values():
            if path not in digests and Path(path).exists():
                digests[path] = digest_of(Path(path))
    for key in {key for trial in sweep.trials for key in hub_keys(trial.spec).values()} - set(digests):
        if commit := commit_of(key):
            digests[key] = commit
    return replace(sweep, digests=digests, sources=sources)


def digest_of(path: Path) -> str:
    return _digest(path, files_under(path))


def files_under(path: Path) -> Iterator[Path]:
    """In a fixed order, without hidden files, caches and sweep folders."""
    if not path.is_dir():
        yield path
    for folder, children, names in os.walk(path):
        is_sweep = INDEX in names and ("trials" in children or LOCK in names)
        children[:] = [] if is_sweep else sorted(c for c in children if c[0] != "." and c != "__pycache__")
        yield from (Path(folder, name) for name in sorted(names) if name[0] != "." and not is_sweep)


def _source_digest(recipe: str, directory: str) -> str:
    """Of the user's own code, and so empty for a recipe of ours."""
    if catalog.is_ours(recipe):
        return ""
    sources = sources_of(recipe, directory)
    names = {file: file.relative_to(root) for file, root in sources.files.items()}
    return _hash(sorted(_text_digest(names[file], text) for file, text in sources.texts.items()))


def _recipe_digest(recipe: str, directory: str) -> str:
    if catalog.is_ours(recipe):
        return with_library(_code_digest("recipes"), installed_version("transformers"))
    library = installed_version("transformers") if sources_of(recipe, directory).uses_transformers else ""
    return with_library(_source_digest(recipe, directory), library)


def with_library(source_digest: str, transformers_version: str) -> str:
    """A recipe's whole digest."""
    return _hash([source_digest, transformers_version])


@cache
def _code_digest(package: str) -> str:
    folder = _PACKAGE / package
    return _digest(folder, iter(sorted(folder.rglob("*.py"))))


@cache
def measuring_version() -> str:
    """Our version, with a digest that changes whenever the code that measures trials does."""
    return f"{__version__}+{_hash([_code_digest('workers'), _code_digest('recipes')])[:_ID_LENGTH]}"


def _text_digest(name: Path, text: bytes) -> str:
    return hashlib.sha256(os.fsencode(name) + b"\0%d\0" % len(text) + text).hexdigest()[:32]


def installed_version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return ""


def _digest(root: Path, files: Iterator[Path]) -> str:
    digest, budget = hashlib.sha256(), _READ_WHOLE
    for file in islice(filter(Path.is_file, files), _FILES_SEEN):
        status = file.stat()
        digest.update(os.fsencode(file.relative_to(root)) + b"\0%d\0" % status.st_size)
        if status.st_size <= budget and os.access(file, os.R_OK):
            budget -= status.st_size
            digest.update(file.read_bytes())
        else:
            digest.update(b"%d" % status.st_mtime_ns)
    return digest.hexdigest()[:32]


def _hash(value: Any) -> str:
    return hashlib.sha256(serial.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _changed(record: Any, plain: Any) -> dict[str, Any]:
    """Only what differs from the default, so that a field added in a later release keeps the old ids."""
    return {key: value for key, value in vars(record).items() if value != getattr(plain, key)}


class Namer:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        recipes = {trial.spec.recipe for trial in sweep.trials}
        names = [Path(recipe).name for recipe in recipes]
        # A file's own name will do, wherever the project lies, unless two recipes share it.
        self._short = {
            r: Path(r).name
            for r in recipes
            if r.startswith(("/", "hf:/", "script:/")) and names.count(Path(r).name) == 1
        }

    def named(self, trial: Trial) -> Trial:
        spec, digests = trial.spec, self._sweep.digests
        content: dict[str, Any] = _changed(spec, Spec("")) | {
            "train": _changed(spec.train, Train()),
            "wrap": _changed(spec.wrap, Wrap()),
        }
        content["recipe"] = [self._short.get(spec.recipe, spec.recipe), digests.get(spec.recipe)]
        for key, path in input_paths(spec).items():
            section, _, name = key.partition(".")
            if not name:
                content["recipe"].append(digests.get(path))
            elif path in digests:
                content[section] = content[section] | {name: [Path(path).name, digests[path]]}
        # The commit stands for a branch or tag, so that pinning a model where it is keeps its results.
        if commits := {role: digests[key] for role, key in hub_keys(spec).items() if key in digests}:
            content["model"] = content.get("model", {}) | commits
        return replace(trial, id=_hash([content, trial.wrap, self._sweep.machine])[:_ID_LENGTH])


def identified(sweep: Sweep, machine: Machine) -> Sweep:
    """Trials that turn out the same become one, and a twin that the grid lacks is added."""
    sweep = replace(sweep, machine=machine)
    namer = Namer(sweep)
    trials: dict[str, Trial] = {}
    twins: dict[str, Trial] = {}

    def with_twin(trial: Trial) -> Trial:
        trial = namer.named(trial)
        if sweep.twins and (twin := twin_of(trial)):
            twin = with_twin(twin)  # a quantised trial's twin has its own
            trial, twins[twin.id] = replace(trial, twin=twin.id), twin
        return trial

    for trial in sweep.trials:
        trial = with_twin(replace(trial, spec=replace(trial.spec, device=machine.device)))
        trials.setdefault(trial.id, trial)
    added = [twin for twin in twins.values() if twin.id not in trials]
    return replace(sweep, trials=[*trials.values(), *added])
