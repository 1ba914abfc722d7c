"""How long `fix` takes on flan-t5-small in fp16, beside another checkout of Orchestrate.

    git worktree add ../earlier COMMIT
    python benchmarks/fix.py EN_RO.jsonl [--against ../earlier] [--repeats 2]

Each side fixes a sweep of its own, as the README's example does. Only `fix` is timed, by the wall clock.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SWEEP = (
    "sweep conf/amp.yaml recipe=seq2seq model.pretrained=google/flan-t5-small precision=fp16-mixed "
    "train.steps=4 train.lr=1e-5"
)


def orchestrate(checkout: Path, *words: str) -> str:
    command = [sys.executable, "-P", "-m", "orchestrator", *words]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(checkout)}, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def timed_fix(checkout: Path, swept: Path) -> float:
    out = str(shutil.copytree(swept, swept.with_name("fixed")))
    start = time.perf_counter()
    orchestrate(checkout, "fix", out)
    seconds = time.perf_counter() - start
    trials = json.loads(orchestrate(checkout, "report", out, "--format", "json"))["trials"]
    (fix,) = (trial["fix"] for trial in trials if trial["fix"])
    print(f"{checkout}: {seconds:.0f} s, verified {fix['verified']}, {fix['overrides']}", flush=True)
    shutil.rmtree(out)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    checkouts = [path.resolve() for path in (Path(__file__).parents[1], arguments.against) if path]
    with tempfile.TemporaryDirectory() as scratch:
        sweeps = {checkout: Path(scratch, str(index)) for index, checkout in enumerate(checkouts)}
        for checkout, out in sweeps.items():
            orchestrate(checkout, *SWEEP.split(), f"data.path={arguments.data.resolve()}", "--out", str(out))
        rounds = [[timed_fix(*side) for side in sweeps.items()] for _ in range(arguments.repeats)]
    if arguments.against:
        print(f"Ours over theirs: {statistics.median(ours / theirs for ours, theirs in rounds):.2f}")


if __name__ == "__main__":
    main()
