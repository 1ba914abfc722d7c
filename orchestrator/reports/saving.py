"""Puts the HTML report into its folder."""

import logging

from ..judging.results import Results

_REPORT = "report.html"


def save_report(results: Results) -> None:
    """A report that cannot be drawn costs that one file, and never the table."""
    try:
        from .html import render

        results.store.save_text(_REPORT, render(results))
    except Exception as error:
        logging.getLogger(__name__).debug("The report could not be drawn", exc_info=True)
        results.store.unsaved[results.store.folder / _REPORT] = repr(error)
