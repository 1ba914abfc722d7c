import pytest


@pytest.mark.parametrize(
    ("changes", "words", "message"),
    [
        (
            "import not_installed",
            [],
            "failed to import: ModuleNotFoundError: No module named 'not_installed'",
        ),
        ("def oops(:", [], "SyntaxError"),
        ("del loss", [], "must define loss()"),
        ("import os; os._exit(3)", [], "failed to import"),
        ("", ["precision=fp16"], "could mean fp16-mixed"),
        ("", ["data.path=empty.txt"], "empty.txt is empty"),
        ("", ["data.path=model.py"], "data.path: no recipe reads this key"),
        (
            "def build(config): return nn.Linear(8, config.model.get('width', 1))",
            ["model.widht=2"],
            '"model.width"',
        ),
        ("", ["fp32_modules=[nothing.*]"], "matches no module"),
        ("", ["world_size=2", "train.accumulate=3"], "16 rows does not divide"),
        ("", ["world_size=4096"], "needs 4096 CPUs"),
        ("", ["--out", "."], "holds other files"),
    ],
)
def test_bad_input_exits_2_before_anything_is_started_or_written(orchestrate, changes, words, message):
    orchestrate.recipe(changes=changes)
    orchestrate.write("empty.txt", "")
    done = orchestrate("check", "model.py", *words, expect=2, PYTHONDONTWRITEBYTECODE="1")
    assert message in done.stderr and "Traceback" not in done.stderr and not done.stdout
    assert sorted(path.name for path in orchestrate.folder.iterdir()) == ["empty.txt", "model.py"]
    assert orchestrate.processes() == []


@pytest.mark.parametrize("command", ["report", "explain", "fix", "publish"])
def test_a_folder_without_a_sweep_is_refused(orchestrate, command):
    assert "not a sweep folder" in orchestrate(command, ".", expect=2).stderr


def test_init_overwrites_nothing(orchestrate):
    mine = orchestrate.write("my_model.py", "mine")
    orchestrate("init", expect=2)
    assert list(orchestrate.folder.iterdir()) == [mine] and mine.read_text() == "mine"
