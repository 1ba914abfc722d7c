"""The libraries that only some recipes and commands use, and how to install one that is missing."""

from importlib.util import find_spec

from ..errors import InputError

# As in pyproject.toml.
EXTRAS = {
    "audio": ("soundfile", "scipy"),
    "lora": ("peft",),
    "mlflow": ("mlflow",),
    "sentencepiece": ("sentencepiece",),
    "tables": ("pyarrow",),
    "tensorboard": ("tensorboard",),
}


def require(extra: str, purpose: str) -> None:
    """Refuses `purpose` unless the extra is installed. Imports none of it."""
    if lacking := [library for library in EXTRAS[extra] if not find_spec(library)]:
        raise InputError(
            f"{purpose} needs {' and '.join(lacking)}. "
            f"In your clone of Orchestrate, run: pip install '.[{extra}]'"
        )
