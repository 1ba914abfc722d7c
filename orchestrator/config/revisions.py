"""The commit that each of a trial's models on the hub is at, so that a changed model is another trial."""

from contextlib import suppress
from pathlib import Path

from ..recipes import catalog
from ..workers.schema.spec import Spec

PREFIX = "hub:"  # of their keys among a sweep's digests
_ONE_OF_ITS_FILES = ("config.json", "tokenizer_config.json")


def model_named_in(spec: Spec) -> str | None:
    """The folder or hub name of the model that a recipe of ours loads."""
    if spec.recipe.startswith(catalog.HUB_PREFIX):
        return spec.recipe.removeprefix(catalog.HUB_PREFIX)
    return spec.model.get("pretrained") if catalog.is_ours(spec.recipe) else None


def hub_keys(spec: Spec) -> dict[str, str]:
    """For its model and its tokenizer, where they are on the hub, a key such as `hub:org/name@main`."""
    model = model_named_in(spec)
    tokenizer = spec.model.get("tokenizer") if catalog.is_ours(spec.recipe) else None
    return {
        role: f"{PREFIX}{name}@{(name == model and spec.model.get('revision')) or 'main'}"
        for role, name in (("revision", model), ("tokenizer_revision", tokenizer))
        if isinstance(name, str) and name not in ("", "learnt") and not name.startswith("/")
    }


def commit_of(key: str) -> str | None:
    """As transformers will find it: on the hub, or else in the cache. None if neither has it."""
    from huggingface_hub import hf_hub_download  # slow to import, and most sweeps name no such model

    name, _, revision = key.removeprefix(PREFIX).partition("@")
    for file in _ONE_OF_ITS_FILES:
        with suppress(Exception):  # the worker that loads the model says what is wrong
            return Path(hf_hub_download(name, file, revision=revision)).parent.name
    return None
