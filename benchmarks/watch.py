"""What `watch` adds to a user's own loop, in time and in memory.

    python benchmarks/watch.py [--only time memory] [--recipes seq2seq clip] [--steps 100]

Time is process CPU time on one thread. Each way of watching has a process of its own, and they take turns,
step by step, on the same batches. They train in fp32, a CPU's shortest step and so the hardest test.
Exits 1 if a target is missed.
"""

import argparse
import gc
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, redirect_stderr, redirect_stdout
from io import StringIO
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import torch
from torch import nn
from transformers.debug_utils import DebugUnderflowOverflow

import orchestrator
import orchestrator.workers.attach.adapter  # or one side would pay for the import
from orchestrator.recipes.catalog import BUILT_IN
from orchestrator.workers.schema.spec import Spec
from orchestrator.workers.training import assembly
from orchestrator.workers.training.batches import BatchStream

TIME_TARGET, MOST_GROWTH_BYTES = 1.05, 5e6
PARTS = ("time", "memory")
PEER_STEPS = 3  # the peers cost the same at every step, so a few will do
MEMORY_STEPS = (1_000, 10_000, 100_000)


class TolerantDebugger(DebugUnderflowOverflow):
    """As it comes, it raises at a boolean mask, and at a mask's -inf."""

    def analyse_variable(self, var: Any, ctx: str) -> None:
        if not torch.is_tensor(var) or var.dtype is not torch.bool:
            with redirect_stdout(StringIO()):
                super().analyse_variable(var, ctx)
        self.detected_overflow = False


Way = Callable[[nn.Module, str], AbstractContextManager[Any]]
WAYS: dict[str, Way] = {
    "bare": lambda model, folder: nullcontext(),
    "watch": lambda model, folder: orchestrator.watch(model, out=folder),
    "detect_anomaly": lambda model, folder: torch.autograd.set_detect_anomaly(True),
    "DebugUnderflowOverflow": lambda model, folder: nullcontext(TolerantDebugger(model)),
}


def train(way: Way, model: nn.Module, loss_of: Any, batches: list[Any], parent: Connection) -> None:
    """Takes a step whenever it is told to, and answers with its seconds."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(StringIO()), way(model, folder):
        while (step := parent.recv()) is not None:
            start = time.process_time()
            loss_of(model, batches[step % len(batches)]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            parent.send(time.process_time() - start)
        start = time.process_time()
    parent.send(time.process_time() - start)  # the last look, and the report


def time_of(name: str, steps: int) -> bool:
    spec = Spec(name, model={"size": "small"})
    recipe = assembly.load_recipe(spec)
    model, batches = assembly.build(recipe, spec), list(islice(BatchStream(recipe, spec), 8))
    gc.freeze()  # or a walk over every imported object lands in one side's step
    pipes: dict[str, Connection] = {}
    for label, way in WAYS.items():
        pipes[label], theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(
            target=train, args=(way, model, recipe.loss, batches, theirs), daemon=True
        )
        child.start()
        theirs.close()
    seconds: dict[str, list[float]] = {label: [] for label in WAYS}
    for step in range(steps):
        labels = list(WAYS) if step < PEER_STEPS else ["bare", "watch"]
        for label in reversed(labels) if step % 2 else labels:
            pipes[label].send(step)
            seconds[label].append(pipes[label].recv())
    ends = {}
    for label, pipe in pipes.items():
        pipe.send(None)
        ends[label] = pipe.recv()
    for running in multiprocessing.active_children():
        running.join()
    bare = seconds.pop("bare")
    # The peers' few steps are taken without the first, which pays for allocation.
    ratios = {label: sum(each[1:]) / sum(bare[1 : len(each)]) for label, each in seconds.items()}
    ratios["watch"] = (sum(seconds["watch"]) + ends["watch"]) / sum(bare)
    ratios["its first 128 steps"] = sum(seconds["watch"][:128]) / sum(bare[:128])
    figures = "   ".join(f"{label} {ratio:.3f}" for label, ratio in ratios.items())
    print(f"  {name:12} step {fmean(bare[1:]) * 1e3:,.0f} ms   {figures}", flush=True)
    return ratios["watch"] <= TIME_TARGET


def memory() -> bool:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer, process, resident = torch.optim.SGD(model.parameters(), 1e-2), psutil.Process(), []
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stderr(StringIO()),
        orchestrator.watch(model, out=folder),
    ):
        for step in range(1, MEMORY_STEPS[-1] + 1):
            x = torch.randn(16, 8)
            nn.functional.mse_loss(model(x), x.mean(1, keepdim=True).sin()).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step in MEMORY_STEPS:
                resident.append(process.memory_info().rss)
                stored = sum(file.stat().st_size for file in Path(folder).rglob("*.json"))
                print(
                    f"  {step:7,} steps: {resident[-1] / 1e6:.1f} MB resident, {stored / 1e3:.0f} kB stored",
                    flush=True,
                )
    return resident[-1] - resident[0] <= MOST_GROWTH_BYTES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--recipes", nargs="+", choices=BUILT_IN, default=["speech2text"]
    )  # the shortest step
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    met = []
    if "time" in arguments.only:
        print(f"time: times a bare step of the small model in fp32 (target {TIME_TARGET})")
        met += [time_of(name, arguments.steps) for name in arguments.recipes]
    if "memory" in arguments.only:
        print("memory: of a watched loop")
        met.append(memory())
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
