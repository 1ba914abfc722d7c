"""Runs one grid through `orchestrate sweep` and through each way of doing it by hand, and prints the ratios.

    pip install ".[bench]"
    python benchmarks/peers.py [--grids short long] [--repeats 3] [--ways floor ...]

Each figure is the wall time of a whole command. The ways take turns, and a ratio is taken within a round.
The peers run our training step and our half-precision kernels, but for the one marked native.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

HERE = Path(__file__).parent.absolute() / "by_hand"
OURS = "orchestrate"
GRIDS = {"short": ("fp32,bf16-mixed,fp16-mixed", 8, 20), "long": ("fp32,fp16-mixed", 2, 1500)}
WITHOUT_RAY = "ours-no-ray"
WAYS = (OURS, WITHOUT_RAY, "floor", "hydra", "tune-best", "tune-defaults", "floor-native")


def command(way: str, modes: str, seeds: int, steps: int) -> list[str]:
    grid = [modes, str(seeds), str(steps)]
    if way in (OURS, WITHOUT_RAY):
        overrides = [f"precision={modes}", f"seed=range(0,{seeds})", f"train.steps={steps}"]
        return ["-m", "orchestrator", "sweep", "conf/amp.yaml", f"recipe={HERE / 'model.py'}", *overrides,
                "train.warmup_steps=0", "train.clip_norm=null", "--out", "sweep",
                "--address", "local" if way == OURS else "none"]  # fmt: skip
    if way == "hydra":  # its default launcher would use one core
        launcher = ["hydra/launcher=joblib", f"hydra.launcher.n_jobs={len(os.sched_getaffinity(0))}"]
        overrides = [f"+precision={modes}", f"+seed=range(0,{seeds})", f"+steps={steps}"]
        return [str(HERE / "with_hydra.py"), "-m", *overrides, *launcher]
    if way.startswith("tune"):
        return [str(HERE / "with_tune.py"), *grid, *(["reuse"] if way == "tune-best" else [])]
    return [str(HERE / "floor.py"), *grid]


def run(way: str, grid: tuple[str, int, int]) -> tuple[float, dict[str, float]]:
    """Seconds, and each trial's last loss."""
    with tempfile.TemporaryDirectory(prefix="peer") as name:
        folder = Path(name)
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud it is on
        environment = os.environ | {
            "HOME": name,
            "RAY_TMPDIR": name,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])),
            "BENCHMARK_OUT": name,
            "BENCHMARK_NATIVE": "1" if way.endswith("native") else "",
        }
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *command(way, *grid)],
            cwd=folder,
            env=environment,
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - start
        if done.returncode:
            sys.exit(f"{way} failed:\n{done.stderr[-3000:]}")
        losses = {file.stem: json.loads(file.read_text()) for file in folder.glob("*.loss")}
        for trial in (json.loads(file.read_text()) for file in folder.glob("sweep/trials/*.json")):
            losses[f"{trial['spec']['precision']}-{trial['spec']['seed']}"] = trial["measured"]["losses"][-1]
        return seconds, losses


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def ratio(over: list[float], under: list[float]) -> str:
    return spread([one / other for one, other in zip(over, under, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--grids", nargs="+", choices=GRIDS, default=list(GRIDS))
    parser.add_argument("--ways", nargs="+", choices=WAYS[1:], default=WAYS[1:])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.grids:
        # Native fp16 would take many minutes on the long grid, and show nothing new.
        ways = [OURS, *(way for way in arguments.ways if name == "short" or not way.endswith("native"))]
        seconds: dict[str, list[float]] = {way: [] for way in ways}
        losses = {}
        for repeat in range(arguments.repeats):
            for way in ways if repeat % 2 == 0 else reversed(ways):
                taken, losses[way] = run(way, GRIDS[name])
                seconds[way].append(taken)
                print(f"{name} {way}: {taken:.1f} s", file=sys.stderr)
        print(f"{name} grid: {len(losses[OURS])} trials of {GRIDS[name][2]} steps; median (range)")
        for way in ways:
            times = ratio(seconds[way], seconds[OURS])
            same = "equal losses" if losses[way] == losses[OURS] else "other losses"
            print(f"  {way:<14} {spread(seconds[way])} s, {times} times ours, {same}", flush=True)
        for way, peer in product((OURS, WITHOUT_RAY), ("floor", "hydra")):
            if way in ways and peer in ways:
                print(f"  {way} over {peer}: {ratio(seconds[way], seconds[peer])}", flush=True)


if __name__ == "__main__":
    main()
