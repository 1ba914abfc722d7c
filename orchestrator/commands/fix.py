"""`orchestrate fix`: finds the smallest fix for each failed trial, and proves it by training again."""

from argparse import Namespace
from pathlib import Path

from ..errors import FAILED, FINISHED, NOT_STABLE, MachineryError
from ..fixing.fixer import fix_trials
from ..judging.results import Result, Results
from ..reports import wording
from ..reports.explanation import describe_fix
from ..reports.saving import save_report
from ..reports.table import paragraph
from ..running.console import say
from ..running.training import is_stale
from ..scheduling.addresses import NO_RAY, chosen_address
from ..store import Store
from ..workers.schema.vocabulary import Verdict
from .exit_codes import exit_code


def run(arguments: Namespace) -> int:
    address, store = chosen_address(arguments.address, NO_RAY), Store(arguments.folder)
    results = Results(store)
    chosen = [results.find(arguments.trial)] if arguments.trial else results.finished
    troubled = [
        result
        for result in chosen
        if result.needs_fix or result.verdict not in (Verdict.STABLE, Verdict.SKIPPED)
    ]
    can_run = Path(results.sweep.directory).is_dir()  # else a fix that another version proved has to do
    failed = [
        result
        for result in troubled
        if result.needs_fix
        and not result.measured.watched  # its search ran at the fault
        and (not _is_fixed(result) or (can_run and is_stale(result.fix)))
    ]
    cut_short: dict[str, MachineryError] = {}
    if failed:
        with store.locked():
            say(f"Searching for the fix of {wording.counted(len(failed), 'trial')}")
            for result, fix in fix_trials(results, failed, address):
                if isinstance(fix, MachineryError):
                    cut_short[result.trial.id] = fix
                    say(str(fix))
                else:
                    say(f"{wording.title(result.trial)}: {'fixed' if fix.verified else 'not fixed'}")
            results = Results(store)
            save_report(results)
    troubled = [results.by_id[result.trial.id] for result in troubled]
    print(
        "\n\n".join(_account(result, results, result.trial.id in cut_short) for result in troubled)
        or "No trial failed, so there is nothing to fix."
    )
    if code := exit_code(results, troubled):
        return code
    if cut_short:
        return FAILED
    return FINISHED if all(map(_is_fixed, troubled)) else NOT_STABLE


def _is_fixed(result: Result) -> bool:
    return result.fix is not None and result.fix.verified


def _account(result: Result, results: Results, cut_short: bool) -> str:
    fault = result.judgement.fault
    what = f"{result.verdict}, {wording.place(fault)}" if fault else result.verdict
    if result.outlook:
        what += f", but heading for {wording.place(result.outlook)}"
    lines = [paragraph(f"{result.trial.id} {wording.title(result.trial)}: {what}", rest="    ")]
    if cut_short:
        return "\n".join([*lines, "  The search did not finish. Run the command again to resume it."])
    if result.fix and result.needs_fix:
        return "\n".join([*lines, *describe_fix(result.fix, results)])
    return "\n".join([*lines, paragraph(f"No fix, and nothing was changed: {result.judgement.reason}", "  ")])
