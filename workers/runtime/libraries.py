"""Tells a library's code from the user's own."""

import sysconfig
from functools import cache
from pathlib import Path

import torch

_LIBRARIES = (
    *(sysconfig.get_paths()[name] + "/" for name in ("stdlib", "purelib", "platlib")),
    f"{Path(torch.__file__).parent}/",  # which may have been built in place
    f"{Path(__file__).parent.parent}/",
    "<frozen",
)


@cache
def is_a_librarys(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "-packages/" in file or any(map(_is_installed, Path(file).parents))


@cache
def _is_installed(package: Path) -> bool:
    """In any folder, as by `pip install --target` or a cluster's modules."""
    records = package.parent.glob("*.dist-info") if (package / "__init__.py").is_file() else ()
    return any(record.name.lower().startswith(f"{package.name.lower()}-") for record in records)
