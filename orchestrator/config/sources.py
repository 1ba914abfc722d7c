"""Finds, without running it, the user's own modules that a recipe imports, and the libraries."""

import ast
import re
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ..errors import InputError
from ..recipes import catalog

_OWN_PACKAGE = __name__.partition(".")[0]


@dataclass
class Sources:
    files: dict[Path, Path] = field(default_factory=dict)  # each file, and the folder it is imported from
    texts: dict[Path, bytes] = field(default_factory=dict)  # each file as it was when it was first read
    libraries: set[str] = field(default_factory=set)  # dotted names, which may end in an attribute
    strings: set[str] = field(default_factory=set)  # short ones, which may name files
    sets_environment: bool = False
    imports_by_name: bool = False  # so that any module beside it may be needed

    @property
    def uses_transformers(self) -> bool:
        return any(name.startswith("transformers") for name in self.libraries)


@cache
def sources_of(recipe: str, directory: str) -> Sources:
    """Reads the files once for each command, so that its ids and its trials go by the same code."""
    found, source = Sources(), catalog.split_object(recipe)[0]
    if catalog.is_ours(recipe):
        return found
    roots = [Path(directory), *uninstalled_paths()]
    if catalog.is_file(recipe):
        path = Path(source).resolve()
        _scan(path, path.parent, [path.parent, *roots], found, strict=True)
    else:
        _follow(source, [*roots, *map(Path, sys.path)], roots, found)
    return found


def uninstalled_paths() -> list[Path]:
    installed = (*sysconfig.get_paths().values(), sys.base_prefix, sys.prefix)
    paths = [entry for entry in sys.path if entry and not entry.startswith(installed)]
    return [Path(entry) for entry in paths if Path(entry).name not in ("site-packages", "dist-packages")]


def _follow(name: str, places: list[Path], roots: list[Path], found: Sources) -> None:
    parts = name.split(".")
    if parts[0] in (_OWN_PACKAGE, *sys.builtin_module_names):
        places = []
    for place in places:
        steps = [place.joinpath(*parts[:length]) for length in range(1, len(parts) + 1)]
        candidates = [
            file for step in steps for file in (step / "__init__.py", step.parent / f"{step.name}.py")
        ]
        if files := [file for file in candidates if file.is_file()]:
            for file in files:
                _scan(file, place, roots, found)
            return
    found.libraries.add(name)


def _scan(path: Path, root: Path, roots: list[Path], found: Sources, strict: bool = False) -> None:
    if path in found.files:
        return
    try:
        found.texts[path] = path.read_bytes()
        tree = ast.parse(found.texts[path], path.name)
    except (SyntaxError, ValueError, OSError) as error:
        if strict:
            raise InputError(f"{path.name} failed to import: {type(error).__name__}: {error}") from None
        tree = ast.Module([], [])
    found.files[path] = root
    found.imports_by_name |= bool(re.search(rb"importlib|__import__|runpy", found.texts.get(path, b"")))
    no_files = set(map(id, _keys_and_choices(tree)))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                _follow(alias.name, roots, roots, found)
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(root).parts[: -node.level] if node.level else ()
            for alias in node.names:
                name = ".".join(filter(None, (*package, node.module, alias.name)))
                _follow(name, [root] if node.level else roots, roots, found)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and len(node.value) < 200:
            if id(node) not in no_files:
                found.strings.add(node.value)
        elif (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)) or (
            isinstance(node, ast.Attribute) and node.attr in ("setdefault", "update")
        ):
            found.sets_environment |= ast.unparse(node.value).endswith("environ")


def _keys_and_choices(tree: ast.AST) -> Iterator[ast.AST | None]:
    """Strings such as those in `batch["images"]` and `split == "test"`, which only look like folders."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Subscript):
            yield node.slice
        elif isinstance(node, ast.Dict):
            yield from node.keys
        elif isinstance(node, ast.Compare):
            yield from (node.left, *node.comparators)
