"""What emulation and probes add to training on a CPU, as ratios of process CPU time on one thread.

    python benchmarks/steps.py [--only emulation probes trial leaks] [--recipes clip xlnet] [--sizes tiny]

The two sides of a ratio take turns, step by step, on the same batches and random masks. A bare step is
forward, backward, gradient norm and update, with no probe. Exits 1 if a target is missed.
"""

import argparse
import gc
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from orchestrator.recipes.catalog import BUILT_IN
from orchestrator.workers.emulation import emulate_cuda
from orchestrator.workers.jobs.dispatch import run_job
from orchestrator.workers.jobs.train import TrialLoop
from orchestrator.workers.runtime import randomness
from orchestrator.workers.runtime.ranks import Ranks
from orchestrator.workers.schema.messages import Event, Job, TrainRequest
from orchestrator.workers.schema.records import Measurements
from orchestrator.workers.schema.spec import Spec, Train
from orchestrator.workers.training import assembly
from orchestrator.workers.training.batches import BatchStream
from orchestrator.workers.training.core import Trainer
from orchestrator.workers.watch.schedules import UPDATES_EVERY

EMULATION = {"tiny": (15, 1.5), "small": (7, 1.25)}  # steps timed, and the target
PROBE_TARGET = 1.10
PROBED_BY_DEFAULT = ("seq2seq", "wav2vec2", "xlnet", "speech2text")  # all of them take over 3 minutes


@dataclass(frozen=True)
class Ratio:
    label: str
    value: float
    target: float = math.inf

    @property
    def missed(self) -> bool:
        return self.value > self.target

    def __str__(self) -> str:
        return f"{self.label} {self.value:.2f}" + f" (over {self.target})" * self.missed


def spec_for(recipe: str, precision: str, size: str, steps: int = 1000, device: str = "cpu") -> Spec:
    # A low loss scale, as a skipped update would make an fp16 step look cheap.
    train = Train(steps=steps, lr=1e-4, loss_scale=128.0)
    return Spec(recipe, precision, device=device, model={"size": size}, train=train)


def set_up(spec: Spec, one_batch: bool = False) -> Trainer:
    recipe = assembly.load_recipe(spec)
    if one_batch:
        first = next(BatchStream(recipe, spec))
        recipe.batches = lambda: [first]
    return assembly.set_up(spec, recipe, Ranks(torch.device(spec.device)), Measurements())


class BareLoop:
    def __init__(self, spec: Spec, clock: Callable[[], float], one_batch: bool = False) -> None:
        self._clock, start = clock, clock()
        self._trainer = set_up(spec, one_batch)
        self._batches = BatchStream(self._trainer.recipe, spec)
        self._random = randomness.capture(self._trainer.ranks.device)
        self.set_up_seconds = clock() - start
        self.seconds: list[float] = []

    def step(self) -> None:
        trainer = self._trainer
        with randomness.preserved(trainer.ranks.device):
            randomness.restore(self._random)
            start = self._clock()
            trainer.step(next(self._batches))
            self.seconds.append(self._clock() - start)
            self._random = randomness.capture(trainer.ranks.device)


class TakingTurns:
    """A trial's `report`: times the step that the trial just took, then lets a bare loop take the same."""

    def __init__(self, bare: BareLoop, clock: Callable[[], float]) -> None:
        self._bare, self._clock = bare, clock
        self.seconds: list[float] = []
        self.since = clock()

    def __call__(self, event: Event) -> None:
        self.seconds.append(self._clock() - self.since)
        self._bare.step()
        self.since = self._clock()


def probed_and_bare(spec: Spec, steps: int, clock: Callable[[], float]) -> tuple[list[float], list[float]]:
    """Each step's seconds. One batch is repeated, so that memory is counted on the first step alone."""
    bare, trainer = BareLoop(spec, clock, one_batch=True), set_up(spec, one_batch=True)
    turns = TakingTurns(bare, clock)
    TrialLoop(trainer, Measurements(), None, turns).run(until=steps)
    return turns.seconds, bare.seconds


def emulation(recipe: str, sizes: list[str]) -> Iterator[Ratio]:
    """The median emulated step over the fp32 step."""
    for size in sizes:
        steps, target = EMULATION[size]
        modes = ("fp32", "fp16-mixed", "bf16-mixed")
        loops = {mode: BareLoop(spec_for(recipe, mode, size), time.process_time) for mode in modes}
        for _ in range(1 + steps):
            for mode, loop in loops.items():
                with emulate_cuda(half_kernels=mode != "fp32"):
                    loop.step()
        for mode in modes[1:]:
            pairs = list(zip(loops[mode].seconds, loops["fp32"].seconds, strict=True))[1:]
            yield Ratio(f"{size} {mode}", statistics.median(half / full for half, full in pairs), target)


def probes(recipe: str) -> Iterator[Ratio]:
    """One full round of the probes. The first step, with its second pass and memory count, stands apart."""
    with emulate_cuda():
        spec = spec_for(recipe, "bf16-mixed", "small")
        probed, bare = probed_and_bare(spec, 1 + UPDATES_EVERY, time.process_time)
    yield Ratio("small bf16-mixed", sum(probed[1:]) / sum(bare[1:]), PROBE_TARGET)
    yield Ratio("its first step", probed[0] / bare[0])


def trial(recipe: str) -> Iterator[Ratio]:
    """All of `run_job` over building the model and taking bare steps, in a warm process."""
    run_job(Job(spec_for(recipe, "bf16-mixed", "tiny", steps=1)))
    for mode, steps in (("fp32", 20), ("bf16-mixed", 20), ("bf16-mixed", 60)):
        spec = spec_for(recipe, mode, "tiny", steps)
        bare = BareLoop(spec, time.process_time)
        turns = TakingTurns(bare, time.process_time)
        measured = run_job(Job(spec), turns)
        whole = sum(turns.seconds) + time.process_time() - turns.since
        if measured.status != "finished":
            sys.exit(f"{recipe} did not train in {mode}: {measured.reason or measured.fault}")
        yield Ratio(f"tiny {mode} x{steps}", whole / (bare.set_up_seconds + sum(bare.seconds)))


def leaks(recipe: str) -> Iterator[Ratio]:
    """Seconds of the looks for leaks, and of the trials without them, over conf/amp.yaml's four modes."""

    def seconds(steps: int, seeks_leaks: bool) -> float:
        start = time.process_time()
        for mode in ("fp32", "bf16-mixed", "fp16-mixed", "bf16-true"):
            run_job(Job(spec_for(recipe, mode, "tiny", steps), TrainRequest(seeks_leaks=seeks_leaks)))
        return time.process_time() - start

    seconds(1, True)  # to warm up
    yield Ratio("looks", seconds(1, True) - seconds(1, False))
    yield Ratio("trials", seconds(60, False))


def main() -> int:
    measures = {measure.__name__: measure for measure in (emulation, probes, trial, leaks)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--recipes", nargs="+", choices=BUILT_IN)
    parser.add_argument(
        "--sizes", nargs="+", choices=EMULATION, default=list(EMULATION), help="for emulation"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    missed = False
    for name in arguments.only:
        print(f"{name}: {measures[name].__doc__}")
        for recipe in arguments.recipes or (PROBED_BY_DEFAULT if name == "probes" else BUILT_IN):
            assembly.load_recipe(spec_for(recipe, "fp32", "tiny"))
            gc.collect()
            gc.freeze()  # or a walk over every imported object lands in one side's step
            ratios = list(
                emulation(recipe, arguments.sizes) if name == "emulation" else measures[name](recipe)
            )
            missed |= any(ratio.missed for ratio in ratios)
            print(f"  {recipe:12}", *ratios, sep="   ", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
