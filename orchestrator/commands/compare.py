"""`orchestrate compare`: where two runs part, and what changed, as a gate for CI."""

import sys
from argparse import Namespace

from ..errors import FINISHED, NOT_STABLE
from ..judging.comparison import compare
from ..judging.results import Results
from ..reports.changes import changes_json, changes_table
from ..running.console import say
from ..store import Store


def run(arguments: Namespace) -> int:
    old, new = Results(Store(arguments.old)), Results(Store(arguments.new))
    machines = [side.sweep.machine.accelerator or side.sweep.machine.device for side in (old, new)]
    if machines[0] != machines[1]:
        say(f"OLD ran on {machines[0]} and NEW on {machines[1]}, which alone can change the figures.")
    comparison = compare(old, new)
    if arguments.format == "html":
        from ..reports.html import render_comparison

        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
        print(render_comparison(comparison, old, new))
    else:
        print(changes_json(comparison) if arguments.format == "json" else changes_table(comparison))
    return NOT_STABLE if comparison.worse else FINISHED
