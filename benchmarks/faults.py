"""Kills a part of a sweep in each round, and compares with an undisturbed sweep.

    python benchmarks/faults.py [--executors ray none] [--rounds 20] [--seed 0]

`ray` is a cluster of two nodes, and `none` is this machine without Ray.
"""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.conftest import Shell
from tests.orchestrator.cluster.faults import VICTIMS, Faults, NoRay
from tests.orchestrator.cluster.nodes import Cluster

EXECUTORS = ("ray", "none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--executors", nargs="+", choices=EXECUTORS, default=EXECUTORS)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    arguments = parser.parse_args()
    for executor in arguments.executors:
        with ExitStack() as stack:
            shell = stack.enter_context(
                closing(Shell(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
            )
            if executor == "ray":
                cluster = stack.enter_context(Cluster())
                cluster.start_head()
                cluster.add_node()
            faults = Faults(cluster if executor == "ray" else NoRay(shell), shell)
            print(
                f"{executor}, undisturbed: {len(faults.expected)} trials, {len(faults.passes)} forward passes"
            )
            print("seed  command  victim       at pass  commands  from checkpoints  seconds", flush=True)
            for seed in range(arguments.seed, arguments.seed + arguments.rounds):
                _round(faults, seed, on_ray=executor == "ray")
        print(f"All {arguments.rounds} rounds gave the undisturbed results and left no process.")


def _round(faults: Faults, seed: int, on_ray: bool) -> None:
    """Each victim in turn: under `sweep`, then on Ray under `submit`, then while `sweep` starts up."""
    victims = VICTIMS if on_ray else NoRay.victims
    lap, place = divmod(seed, len(victims))
    victim, submit, early = victims[-1 - place], on_ray and lap % 3 == 1, lap % 3 == 2
    started = time.monotonic()
    played = faults.play(seed, [victim], submit, early)
    print(
        f"{seed:>4}  {'submit' if submit else 'sweep':<7}  {victim:<11}  {played.kills[0][1]:>7}  "
        f"{played.commands:>8}  {played.resumed_from_checkpoints:>16}  {time.monotonic() - started:>7.0f}",
        flush=True,
    )


if __name__ == "__main__":
    main()
