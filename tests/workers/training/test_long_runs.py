"""Checkpoints, final weights, and starting from someone else's state."""

import math
import os
import runpy
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForSeq2SeqLM

from orchestrator.workers.training import assembly
from orchestrator.workers.training.history import HistoryFile

SHAPES = runpy.run_path(str(Path(__file__).parents[1] / "shapes.py"))
LONG = {"steps": 9, "checkpoint_every": 2, "validate_every": 4, "schedule": "cosine", "lr": 0.02}
SCALED = {"loss_scale": 2.0**16, "loss_scale_window": 2}


@pytest.mark.parametrize(
    ("precision", "preset"),
    [
        ("fp32", "none"),
        ("fp16-mixed", "fsdp"),
        ("fp16-master", "fairscale-oss"),
        pytest.param("bf16-master", "fairscale-fsdp", marks=pytest.mark.slow),
    ],
)
def test_a_killed_run_resumes_bit_for_bit(precision, preset, make_spec, shape, run_on_ranks, tmp_path):
    spec = make_spec(shape("Stateful"), precision, preset, train=LONG | SCALED)
    through = run_on_ranks(spec)
    assert run_on_ranks(spec, tmp_path, killed_after=6) is None
    resumed = run_on_ranks(spec, tmp_path)
    assert resumed.resumed_at in (4, 6)  # the last one may still have been on its way to the disk
    assert sum(through.applied[:4]) > 0
    for field in ("losses", "loss_scales", "learning_rates", "validation"):
        assert getattr(resumed, field) == getattr(through, field)
    assert len(list(tmp_path.glob("*.pt"))) == 2 * spec.world_size


def test_a_checkpoint_that_one_rank_cannot_read_gives_way_to_the_one_before(
    make_spec, shape, run_on_ranks, tmp_path
):
    spec = make_spec(shape("Stateful"), "fp32", "ddp", train=LONG)
    through = run_on_ranks(spec, tmp_path)
    max(tmp_path.glob("*rank-1.pt")).write_bytes(b"cut short")
    resumed = run_on_ranks(spec, tmp_path)
    assert (resumed.resumed_at, resumed.losses) == (6, through.losses)


def test_a_checkpoint_does_not_grow_with_the_run(make_spec, shape, run_on_ranks, tmp_path):
    run_on_ranks(make_spec(shape("Plain"), train={"steps": 101, "checkpoint_every": 50}), tmp_path)
    earlier, later = (file.stat().st_size for file in sorted(tmp_path.glob("*.pt")))
    assert later - earlier < 100


def test_a_history_gives_back_each_state_and_stores_a_value_once(tmp_path):
    history, losses = HistoryFile(tmp_path / "history"), [float(step) for step in range(1000)]
    states = [
        {"losses": [math.nan, *losses], "layers": [1, 2], "gone": 1},
        {"losses": [float("nan"), *losses, 0.5], "layers": [2], "new": {"steps": [3]}},
    ]
    marks = [history.add(state) for state in states]
    assert repr([history.read(mark) for mark in marks]) == repr(states)
    assert marks[1][0] < 1.25 * marks[0][0]
    HistoryFile(tmp_path / "history").add({"of": "another run"})
    with pytest.raises(ValueError, match="does not belong"):
        history.read(marks[0])


def test_a_checkpoint_of_another_model_gives_a_fresh_start(make_spec, shape, run_on_ranks, tmp_path):
    run_on_ranks(make_spec(shape("Plain"), train=LONG), tmp_path)
    measured = run_on_ranks(make_spec(shape("Lstm"), train=LONG), tmp_path)
    assert (measured.status, measured.resumed_at) == ("finished", None)
    assert "started afresh" in measured.warnings[0]


def test_a_folder_that_cannot_be_written_is_refused_before_training(make_spec, shape, run_on_ranks, tmp_path):
    (tmp_path / "file").touch()
    measured = run_on_ranks(make_spec(shape("Plain"), train=LONG), tmp_path / "file" / "checkpoints")
    assert (measured.bad_input, measured.losses) == (True, [])
    assert "cannot be written" in measured.reason


@pytest.mark.parametrize(
    ("precision", "preset"), [("fp32", "fairscale-fsdp"), ("bf16-master", "fairscale-oss")]
)
def test_final_weights_load_in_plain_pytorch(precision, preset, make_spec, shape, run_on_ranks, tmp_path):
    spec = make_spec(shape("Tied"), precision, preset, train={"validate_every": 3, "save_weights": True})
    before, after = run_on_ranks(spec, tmp_path).validation["loss"].values
    recipe = SHAPES["Tied"]()
    model = recipe.build()
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "weights" / "model.safetensors"))
    loss = sum(recipe.loss(model, batch).item() for batch in recipe.validation()) / 2
    assert abs(loss - after) < (1e-5 if precision == "fp32" else 0.02) < before - after


def test_final_weights_of_a_sharded_model_load_in_plain_transformers(make_spec, run_on_ranks, tmp_path):
    train = {"steps": 2, "batch_size": 4, "validate_every": 2, "validate_batches": 1, "save_weights": True}
    spec = make_spec("seq2seq", "fp32", "fsdp", train=train)
    after = run_on_ranks(spec, tmp_path).validation["loss"].values[-1]
    recipe, model = assembly.load_recipe(spec), AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "weights")
    assert recipe.loss(model, next(iter(recipe.validation()))).item() == pytest.approx(after, abs=1e-5)


def train_elsewhere(path, grouped):
    """Saves a plain loop's state after two steps, and returns the losses of its next three."""
    recipe, losses = SHAPES["Plain"](), []
    torch.manual_seed(5)
    model = recipe.build()
    by_rank = [{"params": [p for p in model.parameters() if p.dim() == rank]} for rank in (2, 1)]
    optimizer = torch.optim.AdamW(by_rank if grouped else model.parameters(), lr=0.05)
    for step, batch in enumerate(recipe.batches()):
        if step == 2:
            weights = {f"module.{key}": value for key, value in model.state_dict().items()}
            scaler = torch.amp.GradScaler("cpu", init_scale=512.0).state_dict()
            torch.save({"model": weights, "optimizer": optimizer.state_dict(), "scaler": scaler}, path)
            safetensors.torch.save_file(model.state_dict(), path.with_suffix(".safetensors"))
        loss = recipe.loss(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses[2:]


@pytest.mark.parametrize(
    ("precision", "preset", "grouped"),
    [("fp32", "none", True), ("fp32", "fsdp", False), ("fp16-master", "fairscale-fsdp", False)],
)
def test_init_from_carries_on_where_another_loop_stopped(
    precision, preset, grouped, make_spec, shape, run_on_ranks, tmp_path
):
    expected = train_elsewhere(tmp_path / "state.pt", grouped)
    train = {"init_from": str(tmp_path / "state.pt"), "lr": 0.05}
    measured = run_on_ranks(make_spec(shape("Plain"), precision, preset, train=train, data={"skip": 2}))
    assert measured.losses == pytest.approx(expected, abs=1e-5 if precision == "fp32" else 3e-3)
    assert measured.loss_scales[0] == (1 if precision == "fp32" else 512)


def test_init_from_reads_safetensors(make_spec, shape, run_on_ranks, tmp_path):
    expected = train_elsewhere(tmp_path / "state.pt", False)
    train = {"init_from": str(tmp_path / "state.safetensors")}
    measured = run_on_ranks(make_spec(shape("Plain"), train=train, data={"skip": 2}))
    assert measured.losses[0] == pytest.approx(expected[0], abs=1e-6)


@pytest.mark.parametrize(
    ("name", "words"), [("Tied", "does not fit the model"), ("Momentum", "another optimizer")]
)
def test_init_from_refuses_the_state_of_something_else(name, words, make_spec, shape, run_on_ranks, tmp_path):
    train_elsewhere(tmp_path / "state.pt", False)
    measured = run_on_ranks(make_spec(shape(name), train={"init_from": str(tmp_path / "state.pt")}))
    assert measured.bad_input
    assert words in measured.reason


def test_init_from_never_runs_a_pickles_code(make_spec, shape, run_on_ranks, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": MakesAFolder()}, tmp_path / "state.pt")
    measured = run_on_ranks(make_spec(shape("Plain"), train={"init_from": str(tmp_path / "state.pt")}))
    assert "never run" in measured.reason
    assert not (tmp_path / "ran").exists()
