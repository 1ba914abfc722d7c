"""The Unicode CLDR names of emoji, as the `emoji` package ships them."""

import json
from functools import cache
from importlib.metadata import version

from ..cache import cached

DESCRIPTION = "emoji names, English to Spanish"


@cache
def english_and_spanish() -> list[tuple[str, str]]:
    return [
        (english, spanish) for english, spanish in json.loads(cached("emoji", version("emoji"), _extract))
    ]


def word_shapes(sentence: str) -> tuple[str, ...]:
    """Generated tags, since the names come with none."""
    return tuple(
        "capital" if word.istitle() else "word" if word.isalpha() else "other" for word in sentence.split()
    )


def _extract() -> bytes:
    import emoji

    # Older releases load every language on import.
    if load_language := getattr(getattr(emoji, "config", None), "load_language", None):
        load_language("es")
    names = {
        tuple(entry[language].strip(":").replace("_", " ") for language in ("en", "es"))
        for entry in emoji.EMOJI_DATA.values()
        if "es" in entry
    }
    return json.dumps(sorted(names)).encode()
