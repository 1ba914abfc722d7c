"""A table's rows that are marked as held out are never trained on."""

import json
from random import Random

import pyarrow
import pytest
from pyarrow import parquet

from orchestrator.errors import InputError
from orchestrator.recipes.data import translation
from orchestrator.recipes.data.files import lines

SPLITS = ["train", "Train", "", "dev-clean", "test", "Test2017"]
ROWS = [
    {"source": f"row {index}", "target": "" if split == "test" else "rand", "split": split}
    for index, split in enumerate(SPLITS)
]


def saved(path, rows):
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        path.write_text("".join(",".join(cells) + "\n" for cells in (rows[0], *map(dict.values, rows))))
    return str(path)


@pytest.fixture
def corpus(recipe):
    return lambda **settings: translation.pairs(recipe("seq2seq", data__held_out=0, **settings).config)


def sources(examples):
    return sorted(example.source for example in examples)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("name", ["pairs.csv", "pairs.jsonl", "pairs.parquet"])
def test_each_side_gets_its_own_rows(corpus, tmp_path, monkeypatch, name, is_large):
    if is_large:
        monkeypatch.setattr(lines, "SMALL_ROWS", 3)
    path = saved(tmp_path / name, ROWS)
    read = corpus(data__path=path, data__validation=path)
    assert read.count == (None if is_large else 3)
    assert sources(read.training(Random(0))) == ["row 0", "row 1", "row 2"]
    assert sources(read.held_out()) == ["row 3"]
    assert "left out" in read.notes()[0]


def test_a_table_of_test_rows_is_trained_on_only_when_asked(corpus, tmp_path):
    path = saved(tmp_path / "pairs.csv", ROWS[-1:])
    with pytest.raises(InputError, match=r"data\.split_column=none"):
        corpus(data__path=path)
    assert sources(corpus(data__path=path, data__split_column="none").training(Random(0))) == ["row 5"]


def test_the_column_may_have_another_name(corpus, tmp_path):
    rows = [{"source": row["source"], "target": "rand", "fold": row["split"]} for row in ROWS]
    assert corpus(data__path=saved(tmp_path / "pairs.csv", rows), data__split_column="fold").count == 3
