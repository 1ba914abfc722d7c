"""`orchestrate check`: a sweep over one model, as a gate for CI."""

from argparse import Namespace

from ..config.loading import load_check
from ..errors import FINISHED, NOT_STABLE
from ..scheduling.addresses import NO_RAY, chosen_address, is_this_machine
from ..workers.schema.vocabulary import Verdict
from .dry_run import dry_run
from .exit_codes import exit_code
from .sweep import run_and_print, with_budget


def run(arguments: Namespace) -> int:
    address = chosen_address(arguments.address, NO_RAY)
    sweep = load_check(arguments.recipe, with_budget(arguments), local=is_this_machine(address))
    if arguments.dry_run:
        return dry_run(sweep)
    results = run_and_print(sweep, arguments.out, address)
    # A twin that was only added for comparison cannot pass the gate for the modes that were asked for.
    asked = {result.verdict for result in results.finished if not result.trial.added}
    is_stable = asked - {Verdict.SKIPPED} == {Verdict.STABLE}
    is_as_meant = not any(result.has_a_faulty_finding for result in results.finished)
    return exit_code(results) or (FINISHED if is_stable and is_as_meant else NOT_STABLE)
