"""`orchestrate export`: the recommended set-up, or one trial with its fix, as another stack's settings."""

import sys
from argparse import Namespace

from ..config.overrides import parse_override
from ..definitions import Gpu
from ..errors import FINISHED, NOT_STABLE
from ..fixing import remedies
from ..judging.results import Result, Results
from ..reports.stacks.code import as_code
from ..reports.wording import command_line, skipped_checks
from ..running.console import say
from ..store import Store
from ..workers.schema.vocabulary import Verdict


def run(arguments: Namespace) -> int:
    results = Results(Store(arguments.folder))
    chosen = [results.find(arguments.trial)] if arguments.trial else list(results.recommended.values())
    if not chosen and len(results.finished) == 1:  # as in the folder of a watched run
        chosen = results.finished
    if not chosen:
        report = command_line(["orchestrate", "report", str(arguments.folder)])
        say(f"No set-up is recommended. Name a trial to export it with its fix: `{report}` lists them.")
        return NOT_STABLE
    if len(chosen) > 1:
        say(f"There is one block for each of {len(chosen)} recipes. Name a trial to get a single one.")
    sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    per_node = (results.sweep.gpu or Gpu).per_node
    print("\n\n\n".join(_exported(result, arguments.to, per_node) for result in chosen))
    doubts = list(filter(None, map(_doubt, chosen)))
    for doubt in doubts:
        say(doubt)
    return NOT_STABLE if doubts else FINISHED


def _exported(result: Result, stack: str, gpus_per_node: int) -> str:
    trial, remarks, warnings = result.trial, [_doubt(result)], result.warnings
    if result.fix and result.fix.overrides and result.needs_fix:
        changes = {parsed.key: parsed.values[0] for parsed in map(parse_override, result.fix.overrides)}
        trial = remedies.changed(trial, changes, trial.spec.seed)
        remarks.append(f"With its fix: {result.fix.summary}")
        warnings = result.measured.warnings  # such as a repair that the user's loop lacks, fix or no fix
    remarks += [f"Warning: {warning}" for warning in warnings]
    return as_code(result, trial.spec, stack, list(filter(None, remarks)), gpus_per_node)


def _doubt(result: Result) -> str:
    """Why the set-up should not be relied on. Empty for a sound one."""
    if result.needs_fix and result.fix and result.fix.overrides:
        return "" if result.fix.verified else f"The fix of trial {result.trial.id} is not verified."
    if result.verdict != Verdict.STABLE:
        return f"Trial {result.trial.id} is {result.verdict}, and has no fix."
    if result.outlook:
        return f"Trial {result.trial.id} is not expected to hold in a longer run, and has no fix."
    if result.departs_from_its_script:
        return f"Trial {result.trial.id} does not give the script's own losses."
    if result.doubts:
        return f"Trial {result.trial.id} skipped the check {' '.join(skipped_checks(result.doubts))}"
    return ""
