from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download

from orchestrator.recipes.config import Config
from orchestrator.recipes.loader import Recipe

SHARED_DATA = Path(__file__).parents[3] / "shared" / "data"


def nested(**settings):
    values = {"model": {}, "data": {}, "train": {}, "seed": 0, "world_size": 1}
    for key, value in settings.items():
        *parents, leaf = key.split("__")
        table = values
        for parent in parents:
            table = table.setdefault(parent, {})
        table[leaf] = str(value) if isinstance(value, Path) else value
    return Config(values)


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def configure():
    """`configure(model__size="tiny")` is the config with `model.size=tiny`."""
    return nested


@pytest.fixture
def recipe():
    return lambda name, **settings: Recipe(name, nested(**settings))


@pytest.fixture
def start(recipe):
    """The recipe, its seeded model in training mode, and its first batch."""

    def started(name, **settings):
        loaded = recipe(name, **settings)
        torch.manual_seed(0)
        np.random.seed(0)
        return loaded, loaded.build().train(), next(iter(loaded.batches()))

    return started


@pytest.fixture
def same_batches():
    def same(first, second):
        first, second = list(first), list(second)
        return len(first) == len(second) > 0 and all(
            a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)
            for a, b in zip(first, second, strict=True)
        )

    return same


@pytest.fixture
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real data sets are not beside this checkout")
    return SHARED_DATA


@pytest.fixture
def from_hub():
    def fetched(name):
        try:
            hf_hub_download(name, "model.safetensors")
        except Exception as error:
            pytest.skip(f"{name} cannot be fetched: {error}")
        return name

    return fetched
