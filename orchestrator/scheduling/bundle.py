"""Carries the user's recipes and small data to nodes that share no file system with the driver.

The archive mirrors absolute paths, so relative ones between the files still hold where it is unpacked.
"""

import io
import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..config.dotted import flatten
from ..config.identity import files_under, input_paths, installed_version
from ..config.sources import sources_of
from ..definitions import Sweep
from ..recipes import catalog
from ..redaction import hidden, is_a_secrets_name
from ..workers.schema import serial
from ..workers.schema.spec import Spec

LARGEST = 80 * 10**6  # the Jobs API takes little more; anything beyond must be at its path on the cluster
_MOST_FILES, _LARGEST_KEY_FILE = 20_000, 4096
_MANIFEST = "shipped.json"
_MEDIA = re.compile(rb"\.(wav|flac|ogg|mp3|png|jpe?g|webp|bmp|tiff?|gif)\b", re.IGNORECASE)
_PACKAGE = Path(__file__).parent.parent


@dataclass(frozen=True)
class Manifest:
    paths: list[str]  # those that were shipped whole
    roots: list[str]  # that the user's modules are imported from
    transformers_version: str  # on the user's machine


def pack(sweep: Sweep) -> bytes:
    files: dict[Path, int] = {}
    named = {Path(path) for trial in sweep.trials for path in input_paths(trial.spec).values()}
    shipped = [path for path in dict.fromkeys(_wanted(sweep)) if _add(_extent(path, path in named), files)]
    recipes = {trial.spec.recipe for trial in sweep.trials}
    sources = [sources_of(recipe, sweep.directory) for recipe in recipes]
    roots = {str(root) for found in sources for root in found.files.values()}
    texts = {file.resolve(): text for found in sources for file, text in found.texts.items()}
    archive = io.BytesIO()
    with zipfile.ZipFile(
        archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as packed:
        manifest = Manifest(list(map(str, shipped)), sorted(roots), installed_version("transformers"))
        packed.writestr(_MANIFEST, serial.dumps(manifest))
        for file in files:
            if file.resolve() in texts:  # as the trials' ids have it
                packed.writestr(f"root{file}", texts[file.resolve()])
            else:
                packed.write(file, f"root{file}")
    return archive.getvalue()


def describe(archive: bytes, directory: str) -> str:
    """What is sent, in a sentence."""
    with zipfile.ZipFile(io.BytesIO(archive)) as packed:
        total = sum(member.file_size for member in packed.infolist() if member.filename != _MANIFEST)
    names = [os.path.relpath(path, directory) for path in manifest_of(archive).paths]
    yours = (
        f", and {total / 1e6:,.1f} MB of your files: {', '.join(names)}"
        if names
        else ", and none of your files"
    )
    return f"Sending Orchestrate, the config{yours}"


def _wanted(sweep: Sweep) -> Iterator[Path]:
    """Code first, as it must go whatever else does not."""
    here, named, guessed = Path(sweep.directory), list[Path](), list[Path]()
    for recipe in dict.fromkeys(trial.spec.recipe for trial in sweep.trials):
        sources = sources_of(recipe, sweep.directory)
        if catalog.is_file(recipe):
            yield Path(catalog.split_object(recipe)[0])
        yield from sources.files
        for folder in dict.fromkeys(file.parent for file in sources.files):
            if sources.imports_by_name:
                guessed += sorted(folder.glob("*.py"))
            guessed += [
                place / text for text in sorted(sources.strings) for place in (folder, here) if _local(text)
            ]
    for spec in (trial.spec for trial in sweep.trials):
        named += map(Path, input_paths(spec).values())
        values = (value for _, value in flatten({"model": spec.model, "data": spec.data}))
        named += [here / value for value in values if isinstance(value, str) and _local(value.lstrip("/"))]
        guessed += [here / word for word in (w.rpartition("=")[2] for w in spec.script_args) if _local(word)]
    paths = dict.fromkeys([*named, *(path for path in guessed if not _holds_a_secret(path))])
    yield from (Path(os.path.normpath(path)) for path in paths if os.path.exists(path))  # noqa: PTH110


def _holds_a_secret(path: Path) -> bool:
    if path.suffix in (".pem", ".key", ".env", ".p12", ".pfx") or path.name.startswith(("id_rsa", "id_e")):
        return True
    if path.suffix == ".py" or not os.path.isfile(path) or path.stat().st_size > _LARGEST_KEY_FILE:  # noqa: PTH113
        return False
    text = path.read_text(errors="replace") if os.access(path, os.R_OK) else ""
    return is_a_secrets_name(path.stem.removesuffix("s")) or "PRIVATE KEY" in text or hidden(text) != text


def _local(text: str) -> bool:
    """Whether it may name something beside the code, and not the whole folder or one far away."""
    return bool(re.fullmatch(r"\w[^\0\n]*", text)) and ".." not in Path(text).parts


def _extent(path: Path, is_named: bool) -> Iterator[Path]:
    """Its files. A manifest is of no use without the audio or images that lie in its folder."""
    yield from (file for file in files_under(path) if is_named or file == path or not _holds_a_secret(file))
    if path.is_file() and path.suffix.lower() not in (".py", ".safetensors") and os.access(path, os.R_OK):
        with path.open("rb") as manifest:
            lists_media = _MEDIA.search(manifest.read(4096).replace(b"\0", b""))
        if lists_media:
            yield from (file for file in files_under(path.parent) if _MEDIA.match(os.fsencode(file.suffix)))


def _add(extent: Iterator[Path], files: dict[Path, int]) -> bool:
    """All of it, or nothing if it is too large."""
    new, room = {}, LARGEST - sum(files.values())
    for file in extent:
        if file not in files and file.is_file() and os.access(file, os.R_OK):
            new[file] = file.stat().st_size
            room -= new[file]
            if room < 0 or len(new) > _MOST_FILES:
                return False
    files |= new
    return True


def manifest_of(archive: bytes) -> Manifest:
    with zipfile.ZipFile(io.BytesIO(archive)) as packed:
        return serial.parse(Manifest, json.loads(packed.read(_MANIFEST)))


@dataclass(frozen=True)
class Unpacked:
    root: str
    paths: frozenset[str]
    import_paths: list[str]

    def moved(self, value: Any) -> Any:
        """The same JSON value, with each shipped path as it is on this node."""
        if isinstance(value, dict):
            return {key: self.moved(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.moved, value))
        for prefix in (catalog.HUB_PREFIX, catalog.SCRIPT_PREFIX):
            if isinstance(value, str) and value.startswith(prefix):
                return prefix + self.moved(value.removeprefix(prefix))
        return (
            self.root + value
            if isinstance(value, str) and catalog.split_object(value)[0] in self.paths
            else value
        )

    def moved_spec(self, spec: Spec) -> Spec:
        return serial.parse(Spec, self.moved(serial.plain(spec)))


def unpack(archive: bytes, folder: Path, directory: str) -> Unpacked:
    with zipfile.ZipFile(io.BytesIO(archive)) as packed:
        packed.extractall(folder)
    manifest, root = manifest_of(archive), str(folder / "root")
    Path(root + directory).mkdir(parents=True, exist_ok=True)
    return Unpacked(root, frozenset(manifest.paths), [root + path for path in manifest.roots])


def copy_packages(folder: Path) -> list[str]:
    """Our code, and what stores a script's run, as plain folders for Ray's `py_modules`: without links."""
    pickler = find_spec("cloudpickle")
    packages = [_PACKAGE, *([Path(pickler.origin).parent] if pickler and pickler.origin else [])]
    ignore = shutil.ignore_patterns("__pycache__")
    return [str(shutil.copytree(package, folder / package.name, ignore=ignore)) for package in packages]
