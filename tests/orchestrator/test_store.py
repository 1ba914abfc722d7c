import json

import pytest

from orchestrator.errors import InputError
from orchestrator.store import Store


@pytest.mark.parametrize("damage", [b"", b'{"format": 1, "id"', b"{}", b"[]", b"\xff\xfe\x00"])
def test_a_damaged_result_costs_only_its_own_trial(made_up, damage):
    whole, damaged = made_up.add("fp32"), made_up.add("bf16-mixed")
    Store(made_up.folder).path(damaged.id).write_bytes(damage)
    results = made_up.results()
    assert ([result.trial for result in results.finished], results.unfinished) == ([whole], [damaged])


def test_a_newer_format_is_refused_and_not_taken_for_damage(made_up):
    path = Store(made_up.folder).path(made_up.add("fp32").id)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(InputError, match="newer orchestrate"):
        made_up.results()


def with_a_new_field_in_every_record(value, key=""):
    if isinstance(value, list):
        return [with_a_new_field_in_every_record(item) for item in value]
    if not isinstance(value, dict):
        return value
    is_a_record = key in ("sweep", "spec", "train", "measured", "memory", "fault") or "spec" in value
    inner = {name: with_a_new_field_in_every_record(item, name) for name, item in value.items()}
    return inner | {"added_later": [1]} if is_a_record else inner


def test_fields_that_a_later_release_adds_to_this_format_cost_no_result(orchestrate):
    orchestrate.recipe()
    check = ("check", "model.py", "precision=bf16-mixed", "train.steps=2", "--out", "out")
    orchestrate(*check)
    before, folder = orchestrate.report("out"), orchestrate.folder / "out"
    for file in (folder / "sweep.json", *folder.glob("trials/*.json")):
        file.write_text(json.dumps(with_a_new_field_in_every_record(json.loads(file.read_text()))))
    assert orchestrate.report("out") == before
    assert "2 already done" in orchestrate(*check).stderr
    assert all("added_later" in file.read_text() for file in folder.glob("trials/*.json"))


@pytest.mark.parametrize("name", ["thesis.tex", "sweep.json"])
def test_a_folder_of_other_files_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="other files"), Store(tmp_path).locked():
        pass
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_a_folder_has_one_writer_at_a_time(tmp_path):
    with Store(tmp_path).locked(), pytest.raises(InputError, match="Another sweep"), Store(tmp_path).locked():
        pass
    with Store(tmp_path).locked():
        Store(tmp_path).save_text("note", "written")
    assert (tmp_path / "note").read_text() == "written"
