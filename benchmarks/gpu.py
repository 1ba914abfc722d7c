"""Holds the CPU's emulation against a real GPU, and times steps and probes there.

    python benchmarks/gpu.py [--only verdicts wraps memory steps] [--recipes NAME...] [--device cpu]

Trials run as those of `orchestrate check` do, so it needs neither Ray, Hydra nor W&B. `--device cpu` only
tries the benchmark itself. Exits 1 if a verdict, a fault or a wrap disagrees. Figures: docs/figures.md.
"""

import argparse
import gc
import statistics
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import torch

from orchestrator import api
from orchestrator.definitions import Sweep, Trial
from orchestrator.errors import OrchestrateError
from orchestrator.judging.results import Result
from orchestrator.recipes.catalog import BUILT_IN
from orchestrator.running.console import progress_on_stderr
from orchestrator.running.prediction import predict
from orchestrator.scheduling.addresses import NO_RAY
from orchestrator.scheduling.here import Here
from orchestrator.workers.precision.policy import Policy
from orchestrator.workers.schema import modes
from orchestrator.workers.schema.spec import Spec, Train, Wrap
from orchestrator.workers.watch.schedules import UPDATES_EVERY

Key = TypeVar("Key")

MIB = 2**20
# The 8- and 4-bit modes are emulated on a GPU too.
MODES = {name: mode for name, mode in modes.MODES.items() if not mode.quantised}
EMULATED_MODES = [name for name, mode in MODES.items() if not mode.tf32]
TIMED_MODES = ("fp32", "tf32", "bf16-mixed", "fp16-mixed")
MEMORY_MODES = ("fp32", "bf16-mixed", "bf16-true", "fp16-master")
_PLANTED_FILE = Path(__file__).parents[1] / "tests" / "gpu" / "planted.py"
PLANTED = """Classifier LinearOverflow GuardedOverflow SilentSquare MaskConstant Fp32Constant Spectrum
    ZeroGradient LostUpdates Probabilities Recurrent Convolutional Attending""".split()  # noqa: SIM905
_IN_BOTH_BACKENDS = {
    "checkpoint": Wrap(checkpoint=1),
    "offload": Wrap(checkpoint=1, offload_activations=True),
    "fsdp": Wrap(shard="fsdp"),
    "fsdp-checkpoint": Wrap(shard="fsdp", checkpoint=1),
}
WRAPS = _IN_BOTH_BACKENDS | {
    "ddp": Wrap(shard="ddp"),
    "fsdp-offload": Wrap(shard="fsdp", offload_params=True),
}
if find_spec("fairscale"):
    for _name, _wrap in (_IN_BOTH_BACKENDS | {"oss": Wrap(shard="oss")}).items():
        WRAPS[f"fairscale-{_name}"] = replace(_wrap, backend="fairscale")


def spec_of(recipe: str, precision: str, device: str = "cuda", steps: int = 60, **others: Any) -> Spec:
    """With the training settings of conf/amp.yaml."""
    train = Train(steps=steps, warmup_steps=5, clip_norm=1.0, compile=others.pop("compile", False))
    name = f"{_PLANTED_FILE}:{recipe}" if recipe in PLANTED else recipe
    return Spec(name, precision, device=device, train=train, **others)


def sweep_of(specs: list[Spec], twins: bool = True) -> Sweep:
    return Sweep("gpu", [Trial(spec, spec.recipe, "none") for spec in specs], str(Path.cwd()), twins=twins)


def results_of(specs: dict[Key, Spec], twins: bool = True) -> dict[Key, Result]:
    """Runs them as one sweep, so they must all be for one device."""
    with tempfile.TemporaryDirectory() as folder:
        finished = api.run(sweep_of(list(specs.values()), twins), Path(folder), NO_RAY).finished
    return {key: next(r for r in finished if r.trial.spec == spec) for key, spec in specs.items()}


def lacks_a_package(recipe: str) -> bool:
    try:
        result = results_of({recipe: spec_of(recipe, "fp32", "cpu", steps=1)})[recipe]
    except OrchestrateError as error:
        return "No module named" in str(error)
    return "No module named" in result.measured.reason


def predicted_and_real_peaks(cells: list[tuple[str, str]], device: str) -> dict[Any, tuple[int, int]]:
    """Of the `small` models that train. The real peaks leave out cuBLAS's workspaces."""
    specs = {cell: spec_of(*cell, device, steps=8, model={"size": "small"}) for cell in cells}
    sweep = sweep_of(list(specs.values()))
    with Here(sweep, device="cpu") as here:
        predictions = dict(zip(specs, predict(sweep.trials, here), strict=True))
    # This model's own tensors take next to nothing.
    results = results_of({**specs, ("", ""): spec_of("Classifier", "fp32", device)}, twins=False)
    workspaces = results.pop(("", "")).metrics["peak_bytes"]
    return {
        cell: (predicted.peak_bytes, result.metrics["peak_bytes"] - workspaces)
        for cell, result in results.items()
        if result.measured.status == "finished" and (predicted := predictions[cell].memory)
    }


def blame(result: Result) -> tuple[str, ...]:
    """The verdict, with the kind of fault and the first module at fault."""
    fault = result.judgement.fault
    return (result.verdict, fault.kind, fault.module) if fault else (result.verdict,)


def largest_gradient_error(result: Result) -> float:
    return max((check.error or 0.0 for check in result.measured.gradient_checks), default=0.0)


def verdicts(recipes: list[str], device: str) -> bool:
    cells = list(product(recipes, MODES))
    both = [results_of({cell: spec_of(*cell, where) for cell in cells}) for where in (device, "cpu")]
    built_in = [recipe for recipe in recipes if recipe not in PLANTED]
    differing = 0
    for label, group in (("built-in", built_in), ("planted", [r for r in recipes if r in PLANTED])):
        pairs = {cell: [blame(results[cell]) for results in both] for cell in product(group, MODES)}
        same = [
            cell for cell, (real, emulated) in pairs.items() if real == emulated and cell[1] in EMULATED_MODES
        ]
        compared = len(group) * len(EMULATED_MODES)
        counts = Counter(real[0] for real, _ in pairs.values())
        print(f"  {label}: {len(same)} of {compared} agree. On the GPU, with tf32: {dict(counts)}")
        for (recipe, mode), (real, emulated) in pairs.items():
            if real != emulated and (mode in EMULATED_MODES or real != ("stable",)):
                print(f"    {recipe} {mode}: real {real}, emulated {emulated}")
                differing += 1
    for name, mode in list(MODES.items())[1:]:
        worst = [
            max(((largest_gradient_error(results[r, name]), r) for r in built_in), default=(0.0, "none"))
            for results in both
        ]
        real, emulated = (f"{error:.4f} ({recipe})" for error, recipe in worst)
        print(
            f"  {name}: gradient error {real}, emulated {emulated}; {mode.format.gradient_tolerance} allowed"
        )
    return not differing


def wraps(recipes: list[str], device: str) -> bool:
    """The recipes take the two modes in turn, which keeps the grid small."""
    modes = ("fp16-mixed", "bf16-mixed")
    specs = {
        (recipe, name): spec_of(recipe, modes[index % 2], device, steps=8, wrap=wrap)
        for index, recipe in enumerate(recipes)
        for name, wrap in WRAPS.items()
    }
    runs = {key: result.measured for key, result in results_of(specs, twins=False).items()}
    failed = 0
    for key, run in runs.items():
        faults = [run.fault, *(check.wrap_fault for check in run.gradient_checks)]
        if run.status != "finished" or any(faults):
            print(f"    {key}: {run.status} {run.reason or next(filter(None, faults))}")
            failed += 1
    error = max(check.wrap_error or 0.0 for run in runs.values() for check in run.gradient_checks)
    print(
        f"  {len(runs) - failed} of {len(runs)} match the unwrapped model; largest gradient error {error:.4f}"
    )
    return not failed


def memory(recipes: list[str], device: str) -> bool:
    peaks = predicted_and_real_peaks(list(product(recipes, MEMORY_MODES)), device)
    print(f"  MiB, predicted/real, less the workspaces: {MEMORY_MODES}")
    for recipe in recipes:
        row = [peaks.get((recipe, mode)) for mode in MEMORY_MODES]
        print(f"  {recipe:12}", *(f"{p[0] / MIB:.0f}/{p[1] / MIB:.0f}" if p else "-" for p in row), sep="\t")
    ratios = [predicted / real for predicted, real in peaks.values()]
    print(f"  ratio {min(ratios):.2f} to {max(ratios):.2f}, median {statistics.median(ratios):.2f}")
    return True


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def step_seconds(recipe: str, mode: str, device: str) -> float:
    from steps import BareLoop, spec_for

    spec = spec_for(recipe, mode, "small", device=device)
    with Policy.of(spec, torch.device(device)).matmul_precision():
        loop = BareLoop(spec, clock, one_batch=True)
        for _ in range(12):
            loop.step()
    return statistics.median(loop.seconds[2:])


def steps(recipes: list[str], device: str) -> bool:
    """In this process, while no trial runs."""
    from steps import probed_and_bare, spec_for

    print(
        f"  ms for a bare step of a small model: {TIMED_MODES}; then with probes over without, in bf16-mixed"
    )
    for recipe in recipes:
        seconds = [step_seconds(recipe, mode, device) for mode in TIMED_MODES]
        gc.collect()
        gc.freeze()
        spec = spec_for(recipe, "bf16-mixed", "small", device=device)
        probed, bare = probed_and_bare(spec, 2 + 2 * UPDATES_EVERY, clock)
        ratio = sum(probed[2:]) / sum(bare[2:])
        print(f"  {recipe:12}", *(f"{1000 * value:.1f}" for value in seconds), f"{ratio:.2f}", sep="\t")
    return True


def main() -> int:
    parts = {part.__name__: part for part in (verdicts, wraps, memory, steps)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--recipes", nargs="+", choices=[*BUILT_IN, *PLANTED], default=[*BUILT_IN, *PLANTED])
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: torch finds no GPU.")
        return 0
    print(
        f"{torch.cuda.get_device_name() if arguments.device == 'cuda' else 'CPU'}, torch {torch.__version__}"
    )
    torch.set_num_threads(1)
    lacking = [recipe for recipe in arguments.recipes if recipe in BUILT_IN and lacks_a_package(recipe)]
    if lacking:
        print("Left out for a missing package:", *lacking)
    recipes = [recipe for recipe in arguments.recipes if recipe not in lacking]
    built_in = [recipe for recipe in recipes if recipe in BUILT_IN]
    agreed = True
    with progress_on_stderr():
        for name in arguments.only:
            if chosen := (recipes if name == "verdicts" else built_in):
                print(name, flush=True)
                agreed &= parts[name](chosen, arguments.device)
    return int(not agreed)


if __name__ == "__main__":
    sys.exit(main())
