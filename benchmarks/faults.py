"""Kills a part of a sweep on a two-node cluster in each round, and compares with an undisturbed sweep.

python benchmarks/faults.py [--rounds 20] [--seed 0]
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.conftest import Shell
from tests.orchestrator.cluster.faults import VICTIMS, Faults
from tests.orchestrator.cluster.nodes import Cluster


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Cluster() as cluster:
        cluster.start_head()
        cluster.add_node()
        shell = Shell(Path(folder))
        try:
            faults = Faults(cluster, shell)
            print(f"Undisturbed: {len(faults.expected)} trials, {len(faults.passes)} forward passes")
            print("seed  command  victim       at pass  commands  from checkpoints  seconds", flush=True)
            for seed in range(arguments.seed, arguments.seed + arguments.rounds):
                _round(faults, seed)
        finally:
            shell.close()
    print(f"All {arguments.rounds} rounds gave the undisturbed results and left no process.")


def _round(faults: Faults, seed: int) -> None:
    """Each victim in turn: under `sweep`, then under `submit`, then while `sweep` starts up."""
    lap, place = divmod(seed, len(VICTIMS))
    victim, submit, early = VICTIMS[-1 - place], lap % 3 == 1, lap % 3 == 2
    started = time.monotonic()
    played = faults.play(seed, [victim], submit, early)
    print(
        f"{seed:>4}  {'submit' if submit else 'sweep':<7}  {victim:<11}  {played.kills[0][1]:>7}  "
        f"{played.commands:>8}  {played.resumed_from_checkpoints:>16}  {time.monotonic() - started:>7.0f}",
        flush=True,
    )


if __name__ == "__main__":
    main()
