"""report.html: one page that needs no network. docs/report.md describes it."""

from .page import render

__all__ = ["render"]
