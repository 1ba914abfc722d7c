"""What checkpointing and sharding save, how close `plan` comes, and what planning a large model costs.

    python benchmarks/memory.py [--only savings accuracy scale]

Peaks are tensor bytes counted on a CPU, on real gloo ranks. Exits 1 if a target is missed.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from orchestrator.recipes.catalog import BUILT_IN
from orchestrator.workers.jobs.dispatch import run_job
from orchestrator.workers.schema.messages import Job, PlanRequest, Prediction, Reply
from orchestrator.workers.schema.spec import Spec, Train, Wrap

WRAPS = {
    "none": Wrap(),
    "checkpoint": Wrap(checkpoint=1),
    "ddp": Wrap(shard="ddp"),
    "fsdp": Wrap(shard="fsdp"),
}
STEPS = 10
T5_3B = {"architecture": "t5", "d_model": 1024, "num_layers": 24, "num_heads": 32, "d_kv": 128, "d_ff": 16384}
Figure = tuple[str, bool]  # a line of the report, and whether it meets its target


# This file is also a user's recipe: a plain transformer.
def build(config: Any) -> nn.Module:
    width, words = config.model.width, config.model.words
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    body = nn.TransformerEncoder(layer, config.model.layers)
    return nn.Sequential(nn.Embedding(words, width), body, nn.Linear(width, words))


def batches(config: Any) -> Iterator[torch.Tensor]:
    yield torch.randint(config.model.words, (config.train.batch_size, config.model.length))


def loss(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch).flatten(0, 1), batch.flatten())


def predict(spec: Spec) -> Prediction | Reply:
    events: list[Any] = []
    reply = run_job(Job(spec, PlanRequest([spec])), events.append)
    return events[0].prediction if events else reply


def peak(recipe: str, wrap: str, model: dict[str, Any], train: Train, planned: bool = False) -> int:
    size = 1 if WRAPS[wrap].shard == "none" else 2
    spec = Spec(recipe, wrap=WRAPS[wrap], world_size=size, model=model, train=train)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["__main__", "torch._dynamo", *(f"orchestrator.recipes.{r}" for r in BUILT_IN)]
    )
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, context) as pool:
        jobs = [Job(spec, rank=rank, rendezvous=f"{folder}/store") for rank in range(size)]
        result, *_ = pool.map(predict, [spec]) if planned else pool.map(run_job, jobs)
    if result.memory is None:
        sys.exit(f"{recipe} under {wrap}: {result.reason}")
    return result.memory.peak_bytes


def savings() -> Iterator[Figure]:
    for label, model, rows, wraps, target in (
        ("activation-heavy", {"width": 64, "length": 256}, 8, ("checkpoint", "none"), 0.6),
        ("parameter-heavy", {"width": 256, "length": 8}, 2, ("fsdp", "ddp"), 0.7),
    ):
        model, train = model | {"layers": 8, "words": 100}, Train(steps=2, batch_size=rows)
        saving, plain = (peak(__file__, wrap, model, train) for wrap in wraps)
        figures = f"{wraps[0]} {saving / 1e6:.1f} MB, {wraps[1]} {plain / 1e6:.1f} MB"
        yield (
            f"{label}: {figures}, {saving / plain:.0%} (target: under {target:.0%})",
            saving < target * plain,
        )


def accuracy() -> Iterator[Figure]:
    train = Train(steps=STEPS)
    for recipe in BUILT_IN:
        errors = {w: peak(recipe, w, {}, train, planned=True) / peak(recipe, w, {}, train) - 1 for w in WRAPS}
        figures = ", ".join(f"{wrap} {error:+.1%}" for wrap, error in errors.items())
        yield f"{recipe}, planned against measured: {figures}", max(map(abs, errors.values())) < 0.05


def scale() -> Iterator[Figure]:
    """The whole command, imports included, with the resident memory of all its processes."""
    plain = {"width": 2560, "layers": 36, "words": 50000, "length": 1024}
    for recipe, model in ((__file__, plain), ("seq2seq", T5_3B | {"vocab_size": 32128})):
        sweep = {"recipe": [recipe], "precision": ["fp32"], "wrap": ["fsdp"], "world_size": [64]}
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder, "large.yaml")
            config.write_text(json.dumps({"sweep": sweep, "model": model, "train": {"batch_size": 128}}))
            started, resident = time.monotonic(), 0
            command = psutil.Popen(
                ["orchestrate", "plan", config, "--format", "json"], stdout=subprocess.PIPE
            )
            while command.poll() is None:
                resident = max(resident, resident_bytes(command))
                time.sleep(0.1)
        seconds = time.monotonic() - started
        parameters = json.load(command.stdout)["trials"][0]["metrics"]["parameter_bytes"] * 64 / 4
        label = f"{Path(recipe).name}, {parameters / 1e9:.1f} billion parameters on 64 ranks"
        yield f"{label}: {seconds:.0f} s, {resident / 1e9:.2f} GB", seconds < 30 and resident < 2e9


def resident_bytes(root: psutil.Process) -> int:
    try:
        return sum(process.memory_info().rss for process in (root, *root.children(recursive=True)))
    except psutil.NoSuchProcess:
        return 0


def main() -> int:
    parts = {part.__name__: part for part in (savings, accuracy, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    missed = False
    for name in parser.parse_args().only:
        for line, met in parts[name]():
            print(line + ("" if met else "  MISSED"), flush=True)
            missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
