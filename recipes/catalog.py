"""Which recipes are built in, and what a recipe's name refers to. Imports nothing heavy."""

from pathlib import PurePath

BUILT_IN = ("seq2seq", "wav2vec2", "conformer", "clip", "xlnet", "speech2text", "speaker", "tts")
HUB_PREFIX = "hf:"


def is_ours(name: str) -> bool:
    return name in BUILT_IN or name.startswith(HUB_PREFIX)


def split_object(name: str) -> tuple[str, str]:
    """`pkg.mod:obj` as its two parts; the second is empty where the module itself is the recipe."""
    source, colon, attribute = name.rpartition(":")
    return (source, attribute) if colon and attribute.isidentifier() else (name, "")


def is_file(name: str) -> bool:
    return not is_ours(name) and PurePath(split_object(name)[0]).suffix == ".py"
