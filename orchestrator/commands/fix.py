"""`orchestrate fix`: finds the smallest fix for each failed trial, and proves it by training again."""

from argparse import Namespace

from ..errors import FINISHED, NOT_STABLE
from ..fixing.fixer import fix_trials
from ..judging.results import Result, Results
from ..judging.verdicts import FAILURES
from ..reports import wording
from ..reports.explanation import describe_fix
from ..reports.table import paragraph
from ..running.progress import say
from ..running.sweeping import save_report
from ..scheduling.connection import chosen_address
from ..store import Store
from .exit_codes import exit_code


def run(arguments: Namespace) -> int:
    address, store = chosen_address(arguments.address), Store(arguments.folder)
    results = Results(store)
    chosen = [results.find(arguments.trial)] if arguments.trial else results.finished
    troubled = [result for result in chosen if result.verdict not in ("stable", "skipped")]
    failed = [result for result in troubled if result.verdict in FAILURES and not _is_fixed(result)]
    if failed:
        with store.locked():
            say(f"Searching for the fix of {wording.counted(len(failed), 'trial')}")
            for result, fix in fix_trials(results, failed, address):
                say(f"{wording.title(result.trial)}: {'fixed' if fix.verified else 'not fixed'}")
            results = Results(store)
            save_report(results)
    troubled = [results.by_id[result.trial.id] for result in troubled]
    print(
        "\n\n".join(_account(result, results) for result in troubled)
        or "No trial failed, so there is nothing to fix."
    )
    return exit_code(results, troubled) or (FINISHED if all(map(_is_fixed, troubled)) else NOT_STABLE)


def _is_fixed(result: Result) -> bool:
    return result.fix is not None and result.fix.verified


def _account(result: Result, results: Results) -> str:
    fault = result.judgement.fault
    what = f"{result.verdict}, {wording.place(fault)}" if fault else result.verdict
    lines = [paragraph(f"{result.trial.id} {wording.title(result.trial)}: {what}", rest="    ")]
    if result.fix and result.verdict in FAILURES:
        return "\n".join([*lines, *describe_fix(result.fix, results)])
    return "\n".join([*lines, paragraph(f"No fix, and nothing was changed: {result.judgement.reason}", "  ")])
