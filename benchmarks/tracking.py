"""Measures what offline W&B adds to the wall time of a whole `orchestrate sweep` command.

    python benchmarks/tracking.py [--rounds 3] [CONFIG] [KEY=VALUE...]

Each round runs the sweep with and without W&B, in turns which goes first, after one short sweep
that warms the caches. Exits 1 if the median round adds a tenth or more.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

AMP = Path(__file__).parents[1] / "conf" / "amp.yaml"
MOST_RATIO = 1.10
MODES = ("disabled", "offline")


def sweep_seconds(config: Path, overrides: list[str], mode: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "orchestrator", "sweep", config, *overrides, f"wandb.mode={mode}"]
        start = time.perf_counter()
        done = subprocess.run([*command, "--out", folder], capture_output=True, text=True)
        seconds = time.perf_counter() - start
        trials, runs = (len(list(Path(folder).glob(f))) for f in ("trials/*.json", "wandb/published/*/*"))
    if done.returncode or runs != (trials + 1 if mode == "offline" else 0):
        sys.exit(f"The sweep exited {done.returncode}, with {runs} runs for {trials} trials:\n{done.stderr}")
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", type=Path, nargs="?", default=AMP)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    sweep_seconds(arguments.config, [*arguments.overrides, "precision=fp32", "train.steps=1"], "offline")
    ratios = []
    for number in range(arguments.rounds):
        order = MODES[::-1] if number % 2 else MODES
        seconds = {mode: sweep_seconds(arguments.config, arguments.overrides, mode) for mode in order}
        ratios.append(seconds["offline"] / seconds["disabled"])
        print(
            f"without W&B {seconds['disabled']:.1f} s, offline {seconds['offline']:.1f} s: {ratios[-1]:.3f}x"
        )
    print(f"median {median(ratios):.3f}x; the target is under {MOST_RATIO:.2f}x")
    return int(median(ratios) >= MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
