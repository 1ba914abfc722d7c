"""No secret is stored or shown, and only measurements reach W&B."""

import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator import redaction
from tests.orchestrator.tracking.stand_in import KEY, StandIn

SECRET, WEIGHT, ROW = b"S3CR3T", 0.123456, 0.654321
ARGUMENTS = ["--hub_token", "S3CR3Ta", "--api-key=S3CR3Tb", "--db", "postgres://me:S3CR3Tc@db/runs"]
ARGUMENTS += ["--header", "Authorization: Bearer S3CR3Tddd", "--extra", '{"password": "S3CR3Te"}']
ENVIRONMENT = {"AWS_SECRET_ACCESS_KEY": "S3CR3Tf", "INDEX": "https://me:S3CR3Tg@index/simple"}
MODEL = f"""
import os, sys, torch
def tell():
    told = [sys.argv[1:], os.environ["AWS_SECRET_ACCESS_KEY"], os.environ["INDEX"], "hf_" + "S3CR" "3T" * 6]
    return repr(told)
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("mark", torch.full((4,), {WEIGHT}))
def rows(step):
    return torch.full((8, 4), {ROW}) * torch.tensor([1, 1, 1, float("nan") if step == 3 else 1])
"""
SCRIPT = f"""{MODEL}
model = Net()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(4 if "WATCHED" in os.environ else 3):
    if "WATCHED" not in os.environ:
        print(tell(), rows(step).tolist())
    model(rows(step)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
if "RAISES" in os.environ:
    raise ValueError(tell())
"""
RECIPE = f"""{MODEL}
def build(config):
    print(config.model.login.password, tell(), rows(0).tolist(), Net().mark.tolist())
    if config.model.hub_token and config.seed:
        raise ValueError(f"{{config.model.hub_token}} {{config.data.url}} {{tell()}}")
    return Net()
def batches(config):
    return [rows(0) * (1e3 if config.data.url else 1)]
def loss(model, batch):
    return (model(batch) * 1e3).square().mean()
"""
CONFIG = """
sweep: {recipe: [model.py], precision: [fp32, fp16-true], seed: [0, 1]}
model: {login: {password: S3CR3Th}}
data: {url: "https://bucket/rows?sig=S3CR3Ti"}
train: {steps: 2}
"""


@pytest.fixture
def server():
    stand_in = StandIn()
    yield stand_in
    stand_in.stop()


def test_secrets_are_nowhere_and_wandb_gets_only_measurements(orchestrate, server):
    for name, text in {"train.py": SCRIPT, "model.py": RECIPE, "sweep.yaml": CONFIG}.items():
        orchestrate.write(name, text)
    online = {"WANDB_MODE": "online", "WANDB_BASE_URL": server.url, "WANDB_API_KEY": KEY}
    shown = []

    def run(*words, expect=0, **environment):
        environment |= ENVIRONMENT | online | {"HOME": str(orchestrate.folder / "out/home")}
        done = orchestrate(*words, expect=expect, **environment)
        shown.append(done.stdout + done.stderr)
        return shown[-1]

    run("watch", "--wandb", "--out", "out/watched", "train.py", *ARGUMENTS, WATCHED="1")
    check = ["check", "script:train.py", "precision=fp32", "train.steps=4", "--out", "out/checked"]
    assert "<hidden:HUB_TOKEN>" in run(*check, "--", *ARGUMENTS, expect=2, RAISES="1")
    run(*check, "--", *ARGUMENTS)
    sweep = ["sweep", "sweep.yaml", "model.hub_token=S3CR3Tj,S3CR3Tk", "--address", "none"]
    run(*sweep, "wandb.mode=online", "--out", "out/swept", expect=1)
    run(*sweep, "--dry-run")
    run("sweep", "sweep.yaml", "--password", "S3CR3Tl", expect=2)
    run("submit", "sweep.yaml", "model.hub_token=no", "--address", "http://me:S3CR3Tm@127.0.0.1:9", expect=1)
    for folder in ("out/watched", "out/checked", "out/swept"):
        run("publish", folder)
        run("explain", folder)
        for kind in ("table", "json", "csv", "html"):
            run("report", folder, "--format", kind)
    assert "which was not stored" in run("fix", "out/swept", expect=2)

    files = {path: path.read_bytes() for path in (orchestrate.folder / "out").rglob("*") if path.is_file()}
    assert [path for path, content in files.items() if SECRET in content] == []
    assert [text for text in shown if SECRET.decode() in text] == []
    marks = [form for mark in (WEIGHT, ROW) for form in (struct.pack("f", mark), str(mark)[:7].encode())]
    assert all(any(mark in content for content in files.values()) for mark in marks)
    sent = b"".join([*server.bodies, *server.uploads.values()])
    assert b"verdict" in sent and b"report.html" in sent
    assert [mark for mark in (SECRET, *marks) if mark in sent] == []

    run("publish", "out/watched", "wandb.upload=[step]")
    assert struct.pack("f", WEIGHT) in b"".join([*server.bodies, *server.uploads.values()])


def test_fix_takes_the_secret_from_the_variable_that_it_names(orchestrate):
    orchestrate.recipe(
        changes="""
        def loss(model, batch, config):
            assert config.model.hub_token == "S3CR3T"
            return (model(batch[0]) * 1e6).float().tanh().mean() + model(batch[0]).float().square().mean()
        """
    )
    check = ["check", "model.py", "precision=fp16-true", "train.steps=3", "model.hub_token=S3CR3T"]
    orchestrate(*check, "--out", "out", expect=3)
    assert "Set HUB_TOKEN to it" in orchestrate("fix", "out", expect=2).stderr
    assert "Verified" in orchestrate("fix", "out", HUB_TOKEN="S3CR3T").stdout
    assert not [path for path in (orchestrate.folder / "out").rglob("*.*") if SECRET in path.read_bytes()]


def test_a_secret_in_a_folder_of_an_earlier_release_is_neither_shown_nor_published(orchestrate):
    folder = shutil.copytree(Path(__file__).parents[2] / "stored/format-1", orchestrate.folder / "old")
    index = json.loads((folder / "sweep.json").read_text())
    for trial in index["sweep"]["trials"]:
        trial["spec"]["script_args"] = trial["settings"]["script.args"] = ["--hub_token", "S3CR3T"]
    (folder / "sweep.json").write_text(json.dumps(index))
    assert "<hidden:HUB_TOKEN>" in orchestrate("report", "old", "--format", "json").stdout
    orchestrate("publish", "old", "wandb.mode=offline")
    assert not [
        path for path in (folder / "wandb").rglob("*") if path.is_file() and SECRET in path.read_bytes()
    ]


@pytest.mark.parametrize(
    "words",
    [
        "--tokenizer gpt2-medium --max_tokens 100000 --pad_token <pad> --eos_token [SEP] --pool_token last",
        "--text_key input_ids --sort-key val_loss --token_file /run/token --first_pass encoder",
        "--revision 3982f7fa0cb437fea5bb802550a89c9012e52852 --run llama3-8b-lr3e4-bs256-fp16-v2",
        "--hub_token --push --use_auth_token True --data s3://bucket/rows.jsonl ssh://git@host/repo",
    ],
)
def test_what_only_looks_like_a_secret_is_kept(words):
    code = "from sys import argv; from orchestrator.redaction import *; learn(argv); print(*hidden(argv[1:]))"
    assert subprocess.check_output([sys.executable, "-c", code, *words.split()], text=True).strip() == words


def test_a_message_about_a_missing_key_or_token_is_kept():
    message = (
        'Missing key: "encoder.layers.11.self_attn.weight". Unexpected key: lm_head.bias; pad_token=None'
    )
    assert redaction.hidden(message) == message


def test_submit_sends_what_the_job_needs_and_names_it(orchestrate, monkeypatch):
    from orchestrator.config.loading import load_check
    from orchestrator.scheduling import bundle

    orchestrate.recipe(changes="import layers\nFILES = 'words.txt', 'token.txt'\nKINDS = {'notes': 1}")
    for name in ("layers.py", "unrelated.py", "words.txt", "token.txt", "notes/diary.md"):
        orchestrate.write(name, "0")
    monkeypatch.chdir(orchestrate.folder)
    sweep = load_check("model.py", [])
    assert bundle.describe(bundle.pack(sweep), sweep.directory).endswith(": model.py, layers.py, words.txt")
