"""Whatever a config holds, it loads or is refused with a message."""

import random
from itertools import product

import pytest

from orchestrator.config.identity import identified, with_digests
from orchestrator.config.keys import KEYS, SECTIONS
from orchestrator.config.loading import load_sweep
from orchestrator.definitions import Machine
from orchestrator.errors import InputError
from orchestrator.reports.wording import title
from orchestrator.workers.schema import serial

# As YAML, and most of them also in the grammar of overrides.
VALUES = [
    *("3", "0", "-1", "0.5", "1e400", "9" * 400, ".nan", "true", "false", "null"),
    *(
        "word",
        "''",
        "x" * 5000,
        r'"a\0b"',
        "~no-such-user/x.yaml",
        "'???'",
        "'${'",
        "'${sweep}'",
        "'${train}'",
    ),
    *(
        "!!binary aGk=",
        "!!set {a}",
        "!!int x",
        "!!timestamp 2024-01-01",
        "!!python/object/apply:pathlib.Path [a]",
    ),
    *("[]", "[3]", "[null]", "[[]]", "[[3], word]", "[[[3]]]", "[{a: 1}]", "[{3: [a]}]", "[{seed: {}}]"),
    *("{}", "{a: 1}", "{a: {}}", "{3: 4}", "{null: 1}", "{a: [{1: 2, b: 3}]}", "{recipe: 3}"),
]
STRUCTURE = ["defaults", "sweep", "zip", "include", "exclude", "hydra", *SECTIONS]
OF_RECIPES = [
    "model.pretrained",
    "model.tokenizer",
    "model.weights",
    "data.validation",
    "model.own",
    "train.own",
]
GPU = {"memory": "80GB", "tflops": "{fp32: 60}", "bandwidth": "3000"}
FIGURES = [*GPU, "source", "like", "per_node", "link"]


def mapping(entries):
    return "{" + ", ".join(f"{key}: {value}" for key, value in entries.items()) + "}"


def config(top=(), sweep=()):
    return {"c.yaml": mapping({"recipe": "clip", "sweep": mapping(dict(sweep))} | dict(top))}


# Each gives the files to write, and the overrides.
PLACES = {
    "top": lambda key, value: (config({key: value}), []),
    "axis": lambda key, value: (config(sweep={key: value}), []),
    "include": lambda key, value: (config(sweep={"include": mapping({key: value})}), []),
    "exclude": lambda key, value: (config(sweep={"exclude": mapping({key: value})}), []),
    "zip": lambda key, value: (config(sweep={"zip": mapping({key: value})}), []),
    "override": lambda key, value: (config(), [f"{key}={value}"]),
    "preset": lambda key, value: (config({"wrap": "mine.yaml"}) | {"mine.yaml": mapping({key: value})}, []),
    "base": lambda key, value: (config({"defaults": "[base]"}) | {"base.yaml": mapping({key: value})}, []),
    "gpu": lambda key, value: (config({"gpu": "mine.yaml"}) | {"mine.yaml": mapping(GPU | {key: value})}, []),
    "file": lambda key, value: ({"c.yaml": value}, []),
}


def all_cases():
    yield from product(
        [place for place in PLACES if place not in ("base", "gpu", "file")],
        [*KEYS, *OF_RECIPES, *STRUCTURE],
        VALUES,
    )
    yield from product(["base"], ["defaults", "seed"], VALUES)
    yield from product(["gpu"], FIGURES, VALUES)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def as_far_as_the_driver_goes(place, key, value):
        files, overrides = PLACES[place](key, value)
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        sweep = identified(with_digests(load_sweep("c.yaml", overrides)), Machine())
        return serial.dumps(sweep), [title(trial) for trial in sweep.trials]

    return as_far_as_the_driver_goes


def test_no_value_in_any_place_gives_a_traceback(load):
    cases = [*product(["top"], ["defaults", "sweep"], VALUES), *product(["file"], [""], VALUES)]
    cases += random.Random(0).sample(list(all_cases()), 500)
    tracebacks, refused = {}, 0
    for case in cases:
        try:
            load(*case)
        except InputError:
            refused += 1
        except Exception as error:
            tracebacks[str(case)[:100]] = repr(error)[:200]
    assert tracebacks == {}
    assert 0.5 < refused / len(cases) < 1


@pytest.mark.parametrize("value", ["{}", "{a: 1}", "[{a: 1}]"])
def test_no_key_takes_a_mapping_and_the_message_names_the_key(load, value):
    exempt = {
        "wrap",
        "script.args",
        "train.optimizer",
        "data.path",
        "data.skip",
    }  # sections, or a recipe's to read
    for key in KEYS.keys() - exempt:
        with pytest.raises(InputError, match=rf"^c.yaml: (sweep\.)?{key}(\.a)?: "):
            load("top", key, value)


@pytest.mark.parametrize(
    ("place", "key"),
    [("top", "defaults"), ("top", "sweep"), ("top", "train"), ("axis", "zip"), ("axis", "exclude")],
)
@pytest.mark.parametrize("value", ["3", "0", "false", "word"])
def test_a_plain_value_in_place_of_a_list_or_a_section_is_refused(load, place, key, value):
    with pytest.raises(InputError, match=rf"^c.yaml: (sweep\.)?{key}: "):
        load(place, key, value)
