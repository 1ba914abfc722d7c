"""report.html, and the page of `compare`. Neither needs a network. docs/report.md describes them."""

from .page import render
from .pairs import render_comparison

__all__ = ["render", "render_comparison"]
