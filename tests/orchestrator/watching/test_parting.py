"""Two real runs that differ by one planted change, and resumed runs whose checkpoint lacks one thing."""

import copy
import json
import random
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import orchestrator
from tests.conftest import SHARED
from tests.orchestrator.watching.conftest import command

DATA = torch.randn(96, 6, generator=torch.Generator().manual_seed(1))


class Steeper(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: 1.5 * gradient)


class Block(nn.Module):
    def __init__(self, eps=1e-5, act=nn.GELU, between=torch.tanh, dropout=0.0, norm=nn.LayerNorm, **_):
        super().__init__()
        self.up, self.norm, self.act = nn.Linear(16, 32), norm(32, eps=eps), act()
        self.drop, self.down, self.between = nn.Dropout(dropout), nn.Linear(32, 16), between

    def forward(self, x):
        return x + self.down(self.between(self.drop(self.act(self.norm(self.up(x))))))


class OwnNorm(nn.LayerNorm):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.square().mean(-1, keepdim=True) + self.eps).sqrt() * self.weight + self.bias


def train(out, stop=6, saved=None, lose=(), rows=8, parts=1, then=None, autocast=None, **changes):
    """Returns a checkpoint, of which a run that is given it as `saved` leaves out `lose`."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), Block(**changes), nn.Linear(16, 1))
    changes.get("init", lambda model: None)(model)
    optimizer = changes.get("optimizer", torch.optim.AdamW)(
        model.parameters(), 1e-2, **changes.get("adam", {})
    )
    scheduler = changes.get("schedule", lambda optimizer: None)(optimizer)
    scaler = torch.amp.GradScaler("cpu", 2.0**20, enabled=autocast is torch.float16)
    owners = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    start = saved["step"] if saved else 0
    if saved:
        for name, owner in owners.items():
            if owner and name not in lose:
                kept = {key: value for key, value in saved[name].items() if key not in lose}
                owner.load_state_dict(copy.deepcopy(kept), *([False] if owner is model else []))
        if "random" not in lose:
            torch.set_rng_state(saved["random"])
    checkpoint = None
    with orchestrator.watch(model, optimizer, out=out):
        for step in range(start, stop):
            epoch, place = divmod(step - start * ("place" in lose), len(DATA) // rows)
            order = changes.get("order", lambda epoch: torch.arange(len(DATA)))(epoch)
            for x in DATA[order[place * rows :][:rows]].chunk(parts):
                with torch.autocast("cpu", autocast) if autocast else nullcontext():
                    loss = changes.get("loss", F.mse_loss)(model(x).float(), x[:, :1].sin())
                scaler.scale(loss / parts).backward()
            if "clip" in changes:
                nn.utils.clip_grad_norm_(model.parameters(), changes["clip"])
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if scheduler:
                scheduler.step()
            if then:
                then(step, model, optimizer)
            if step + 1 == changes.get("save_at", stop):
                checkpoint = {
                    name: copy.deepcopy(owner.state_dict()) for name, owner in owners.items() if owner
                }
                checkpoint |= {"step": step + 1, "random": torch.get_rng_state()}
    return checkpoint


def pair_of(old, new):
    (pair,) = json.loads(command(["compare", str(old), str(new), "--format", "json"], None).out)["pairs"]
    return pair


def place_of(pair):
    found = pair["first_difference"]
    return found and (found["step"], found["what"], found["module"])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    train(folder)
    return folder


def shuffled(epoch):
    return torch.randperm(len(DATA), generator=torch.Generator().manual_seed(epoch))


@torch.no_grad()
def decay_by_hand(step, model, optimizer):
    model[1].down.weight.mul_(1 - 1e-4)


def halve_at_3(step, model, optimizer):
    optimizer.param_groups[0]["lr"] /= 2 if step == 2 else 1


def no_decay_for_biases(weights, rate):
    weights = list(weights)
    groups = [{"params": [w for w in weights if w.dim() > 1]}]
    return torch.optim.AdamW(
        [*groups, {"params": [w for w in weights if w.dim() == 1], "weight_decay": 0}], rate
    )


PLANTED = {
    "a norm's eps": ({"eps": 1e-6}, (0, "forward", "1.norm")),
    "Adam's eps": ({"adam": {"eps": 1e-6}}, (0, "optimizer", "")),
    "an activation": ({"act": nn.SiLU}, (0, "forward", "1.act")),
    "an approximate one": ({"act": lambda: nn.GELU("tanh")}, (0, "forward", "1.act")),
    "a function": ({"between": F.softsign}, (0, "forward", "1")),
    "the loss": ({"loss": F.smooth_l1_loss}, (0, "forward", "")),
    "a backward pass": ({"between": lambda x: Steeper.apply(x).tanh()}, (0, "backward", "1.norm")),
    "a frozen layer": ({"init": lambda model: model[0].requires_grad_(False)}, (0, "backward", "0")),
    "a shuffle": ({"order": shuffled}, (0, "batch", "")),
    "weight decay": ({"adam": {"weight_decay": 0.1}}, (0, "optimizer", "")),
    "decay for some": ({"optimizer": no_decay_for_biases}, (0, "optimizer", "0")),
    "decay by hand": ({"then": decay_by_hand}, (1, "weights", "1.down")),
    "clipping": ({"clip": 0.01}, (0, "optimizer", "")),
    "an initialisation": ({"init": lambda model: nn.init.zeros_(model[1].up.bias)}, (0, "weights", "1.up")),
    "a later rate": ({"then": halve_at_3}, (3, "rate", "")),
    "nothing": ({}, None),
    "an unused stream": ({"then": lambda *_: random.random()}, None),
    "micro-batches": ({"parts": 4}, None),
    "a fused optimizer": ({"adam": {"fused": True}}, None),
    "a rewritten norm": ({"norm": OwnNorm}, None),
    "autocast": ({"autocast": torch.bfloat16}, None),
}


@pytest.mark.parametrize("name", PLANTED)
def test_one_planted_change_is_named_and_rounding_is_not(plain, tmp_path, name):
    changes, expected = PLANTED[name]
    train(tmp_path, **changes)
    pair = pair_of(plain, tmp_path)
    assert place_of(pair) == expected, pair["first_difference"]
    if expected is None:
        assert pair["steps_compared"] == 6
        assert (pair["rounding_from"] is None) == (name in ("nothing", "an unused stream"))


def test_clipping_does_not_move_the_blame_for_a_gradient(tmp_path):
    train(tmp_path / "old", clip=0.01)
    train(tmp_path / "new", clip=0.01, between=lambda x: Steeper.apply(x).tanh())
    assert place_of(pair_of(tmp_path / "old", tmp_path / "new")) == (0, "backward", "1.norm")


def test_a_change_shows_through_the_rounding_of_bf16_and_another_mask_as_the_random_state(tmp_path):
    common = {"autocast": torch.bfloat16, "dropout": 0.1, "stop": 3}
    train(tmp_path / "old", **common)
    train(tmp_path / "relu", act=nn.ReLU, **common)
    train(tmp_path / "drawn", then=lambda *_: torch.rand(1), **common)
    assert place_of(pair_of(tmp_path / "old", tmp_path / "relu")) == (0, "forward", "1.act")
    assert place_of(pair_of(tmp_path / "old", tmp_path / "drawn")) == (1, "random", "")


SCHEDULERS = torch.optim.lr_scheduler
EVERYTHING = {
    "dropout": 0.1,
    "order": shuffled,
    "norm": nn.BatchNorm1d,
    "schedule": lambda optimizer: SCHEDULERS.CosineAnnealingLR(optimizer, 30),
}
WARM_UP = {"schedule": lambda optimizer: SCHEDULERS.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 6))}
SET_UPS = {"everything": EVERYTHING, "warm-up": WARM_UP, "fp16": {"autocast": torch.float16}}


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    made = {}

    def of(name):
        if name not in made:
            folder = tmp_path_factory.mktemp("interrupted")
            train(folder / "whole", 14, **SET_UPS[name])
            made[name] = folder, train(folder / "stopped", 9, **SET_UPS[name])
        return made[name]

    return of


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize(
    ("set_up", "lost", "expected", "words"),
    [
        ("everything", "nothing", None, ""),
        ("everything", "optimizer", ("optimizer", ""), "Adam's moments"),
        ("everything", "place", ("batch", ""), "place in the data"),
        ("everything", "random", ("random", ""), "random state"),
        ("everything", "scheduler", ("rate", ""), "schedule"),
        ("everything", "1.norm.running_var", ("buffers", "1.norm"), "running_var"),
        ("everything", "1.up.weight", ("weights", "1.up"), "some of the weights"),
        ("warm-up", "scheduler", ("rate", ""), "schedule"),
        ("warm-up", "random", None, ""),
        ("fp16", "scaler", ("optimizer", ""), "loss scaler"),
        ("fp16", "nothing", None, ""),
    ],
)
def test_what_a_checkpoint_lost_is_found_beside_the_whole_run_and_beside_the_stopped_one(
    interrupted, tmp_path, set_up, lost, expected, words
):
    folder, saved = interrupted(set_up)
    train(tmp_path, 14, saved, [lost], **SET_UPS[set_up])
    for old, new in (
        (folder / "whole", tmp_path),
        (folder / "stopped", tmp_path),
        (tmp_path, folder / "whole"),
    ):
        pair = pair_of(old, new)
        assert pair["resumed"] == {"run": "new" if new == tmp_path else "old", "step": 9}
        found = place_of(pair)
        assert (found and found[1:]) == expected, (old, pair["first_difference"])
        assert not found or (found[0] in (9, 10) and words in pair["first_difference"]["message"])
        assert pair["changes"] == [] or expected


def test_a_resume_at_the_end_of_an_epoch_in_a_fixed_order_loses_nothing(tmp_path, capsys):
    train(tmp_path, 8, train(tmp_path, 3, rows=32), rows=32)
    said = " ".join(capsys.readouterr().err.split())
    assert "resumes the one in earlier/1 at step 3" in said and "lost" not in said


def test_watch_counts_steps_through_several_resumes_and_says_each_loss_once(tmp_path, capsys):
    first = train(tmp_path, 7, save_at=5, order=shuffled)
    second = train(tmp_path, 9, first, order=shuffled)
    assert "lost" not in capsys.readouterr().err
    train(tmp_path, 12, second, ["optimizer"], order=shuffled)
    said = " ".join(capsys.readouterr().err.split())
    assert "resumes the one in earlier/2 at step 9" in said
    assert said.count("The checkpoint lost") == 1
    assert (
        "at step 9: The checkpoint lost the optimizer's" in orchestrator.load(tmp_path).trials[0].warnings[0]
    )


def test_a_long_run_keeps_few_marks_but_that_of_its_checkpoint(tmp_path, monkeypatch):
    for name, value in {"_MOST_MARKS": 24, "_KEPT_AT_EACH_END": 4, "_MOST_ROUND": 6}.items():
        monkeypatch.setattr(f"orchestrator.workers.schema.fingerprints.{name}", value)
    saved = train(tmp_path / "long", 90, save_at=37)
    (stored,) = (tmp_path / "long").glob("trials/*.json")
    assert len(json.loads(stored.read_text())["measured"]["marks"]["columns"]["step"]) <= 24
    train(tmp_path / "resumed", 40, saved, ["optimizer"])
    assert place_of(pair_of(tmp_path / "long", tmp_path / "resumed")) == (37, "optimizer", "")


def test_a_run_that_is_killed_soon_after_its_checkpoint_has_stored_that_step(tmp_path):
    def kill(step, model, optimizer):
        if step == 4:
            shutil.copytree(tmp_path / "run", tmp_path / "killed")

    train(tmp_path / "resumed", 6, train(tmp_path / "run", save_at=4, then=kill), ["optimizer"])
    assert place_of(pair_of(tmp_path / "killed", tmp_path / "resumed")) == (4, "optimizer", "")


def test_fingerprints_hold_neither_the_data_nor_its_mean(tmp_path):
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(16, 16)), torch.full((4, 4, 4), 7351.25)
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    with orchestrator.watch(model, optimizer, out=tmp_path):
        for _ in range(3):
            model(x).tanh().square().mean().backward()
            optimizer.step()
    (stored,) = tmp_path.glob("trials/*.json")
    marks = json.loads(stored.read_text())["measured"]["marks"]
    assert "1>1" in marks["names"] and "7351.2" not in json.dumps(marks)


def test_a_folder_of_an_earlier_release_is_compared_and_says_that_it_has_no_fingerprints():
    old = str(Path(__file__).parents[2] / "stored/format-1")
    for pair in json.loads(command(["compare", old, old, "--format", "json"], None).out)["pairs"]:
        assert (pair["first_difference"], pair["steps_compared"]) == (None, 0)
    shown = command(["compare", old, old], None).out
    assert "no fingerprints in OLD and NEW" in shown and "No difference" not in shown


@pytest.mark.parametrize("fixed", [[], ["--fixed"]])
@pytest.mark.parametrize("name", ["vintner", "shepherd"])
def test_the_resume_cases_get_their_known_answers(watched, tmp_path, monkeypatch, name, fixed):
    if not (SHARED / "silent").is_dir():
        pytest.skip("the scripts with known answers are not here")
    case, script = (
        json.loads((SHARED / "silent/expected.json").read_text())[name],
        SHARED / f"silent/{name}.py",
    )
    monkeypatch.chdir(tmp_path)
    watched(script, *fixed)
    watched(script, "--stop", str(case["stop"]), *fixed)
    resumed = watched(script, "--resume", *fixed)
    assert ("The checkpoint lost" in resumed.said) == (not fixed)
    for earlier in ("1", "2"):
        found = place_of(pair_of(resumed.folder / "earlier" / earlier, resumed.folder))
        assert found == (None if fixed else (case["stop"], case["what"], ""))
