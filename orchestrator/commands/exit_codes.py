"""The exit code that a sweep's results call for. 2 beats 1, and 1 beats 3."""

from ..errors import BAD_INPUT, FAILED, FINISHED
from ..judging.results import Result, Results
from ..running.console import say
from ..workers.schema.vocabulary import Verdict


def exit_code(results: Results, among: list[Result] | None = None) -> int:
    """Also says on stderr what went wrong that the table does not show."""
    for path, why in results.store.unsaved.items():
        say(f"{path} could not be written: {why}. Resuming will make it again.")
    among = results.finished if among is None else among
    refused = [result.measured.reason for result in among if result.measured.bad_input]
    for reason in dict.fromkeys(refused):
        say(reason)
    if refused:
        return BAD_INPUT
    return (
        FAILED
        if results.store.unsaved or any(result.verdict == Verdict.ERROR for result in among)
        else FINISHED
    )
