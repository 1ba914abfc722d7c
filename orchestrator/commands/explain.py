"""`orchestrate explain`: what broke, where, and why."""

from argparse import Namespace

from ..judging.results import Results
from ..reports.explanation import explain
from ..store import Store

_FEW = 4


def run(arguments: Namespace) -> int:
    results = Results(Store(arguments.folder))
    if arguments.trial:
        print(explain(results, [results.find(arguments.trial)], alone=True))
        return 0
    chosen = [
        result for result in results.finished if not result.holds or result.warnings or result.measured.spikes
    ]
    counts = ", ".join(f"{count:,} {verdict}" for verdict, count in results.counts.items())
    if outlooks := sum(result.outlook is not None for result in results.finished):
        counts += f"; {outlooks:,} with an outlook"
    finished = f"{len(results.finished):,} of {len(results.sweep.trials):,} trials finished"
    print(f"{finished}: {counts}." if counts else f"{finished}.")
    if not chosen:  # nothing went wrong, so the margins are what there is to say
        chosen = results.finished if len(results.finished) <= _FEW else list(results.recommended.values())
    if chosen or results.findings:
        print(f"\n{explain(results, chosen)}")
    return 0
