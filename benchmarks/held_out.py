"""Trains each recipe on a real data set, and prints its held-out loss and metrics before and after.

    python benchmarks/held_out.py [--data ../shared/data] [--only clip]

Exits 1 if a held-out loss does not fall by a tenth.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

AN4, AN4_TEST = "an4/train.jsonl", "an4/test.jsonl"
LEAST_FALL = 0.1


@dataclass(frozen=True)
class Run:
    recipe: str
    steps: int
    path: str
    validation: str | None = None  # None: the recipe holds out a tenth of `path`
    model: dict[str, str] = field(default_factory=dict)


RUNS = [
    Run("seq2seq", 600, "tatoeba-en-ro/train.jsonl", "tatoeba-en-ro/validation.jsonl"),
    Run("wav2vec2", 600, AN4, AN4_TEST),
    Run("wav2vec2", 600, AN4, AN4_TEST, {"objective": "pretrain"}),
    Run("conformer", 600, AN4, AN4_TEST),
    Run("conformer", 600, AN4, AN4_TEST, {"objective": "pretrain"}),
    Run("speech2text", 600, AN4, AN4_TEST),
    Run("speaker", 600, AN4),
    Run("tts", 600, AN4, AN4_TEST),
    Run("clip", 600, "twemoji"),
    Run("xlnet", 600, "tinyshakespeare/input.txt"),
]


def held_out_metrics(run: Run, data: Path) -> dict[str, list[float]]:
    """Each metric's value before the first step and after the last."""
    spec = {
        "recipe": run.recipe,
        "model": run.model,
        "data": {"path": str(data / run.path), "validation": run.validation and str(data / run.validation)},
        "train": {
            "steps": run.steps,
            "validate_every": 60,
            "validate_batches": 1000,
            "lr": 1e-3,
            "warmup_steps": 5,
            "clip_norm": 1.0,
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "spec.json"
        path.write_text(json.dumps(spec))
        trial = subprocess.run([sys.executable, "-m", "orchestrator.workers", path], stdout=subprocess.PIPE)
    measured = json.loads(trial.stdout)
    if measured["status"] != "finished":
        sys.exit(f"{run.recipe}: {measured['reason'] or measured['fault']}")
    return {name: series["values"] for name, series in measured["validation"].items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).resolve().parents[2] / "shared" / "data")
    parser.add_argument("--only", choices=sorted({run.recipe for run in RUNS}))
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        print(f"Skipped: there are no data sets in {arguments.data}.", file=sys.stderr)
        return 0
    print("| Recipe | Held out | Steps | Loss | Task metrics |\n| --- | --- | --- | --- | --- |")
    all_fell = True
    for run in (run for run in RUNS if arguments.only in (None, run.recipe)):
        metrics = held_out_metrics(run, arguments.data)
        print({k: [round(x, 3) for x in v] for k, v in metrics.items()}, file=sys.stderr)
        all_fell &= metrics["loss"][-1] < (1 - LEAST_FALL) * metrics["loss"][0]
        changes = {name: f"{values[0]:.2f} → {values[-1]:.2f}" for name, values in metrics.items()}
        name = " ".join([f"`{run.recipe}`", *run.model.values()])
        split = f"`{run.validation}`" if run.validation else f"a tenth of `{run.path}`"
        others = "; ".join(
            f"{key.replace('_', ' ')} {value}" for key, value in changes.items() if key != "loss"
        )
        print(f"| {name} | {split} | {run.steps} | {changes['loss']} | {others} |", flush=True)
    return int(not all_fell)


if __name__ == "__main__":
    sys.exit(main())
