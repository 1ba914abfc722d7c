"""Progress on stderr: a line for each verdict, and on a terminal a live view of what is running."""

import sys
import time
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

from ..definitions import Trial
from ..judging.case import Judgement
from ..redaction import hidden
from ..reports import wording
from ..scheduling.work import Ended, News, Progressed, Started, Update, Work
from ..workers.schema.messages import Doing, Stepped
from .console import is_shown, say

_HEARTBEAT = 30.0  # seconds of silence in a plain log
_SHOWN = 8
_WIDTH = 80


@dataclass
class _State:
    step: str = ""
    activity: str = "waiting for a worker"

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.step, self.activity))) or "computing"


class Progress:
    def __init__(self, counting: bool = False) -> None:
        """`counting` where the number of trials is known in advance."""
        self._counting = counting
        self.total = self.done = 0
        self._running: dict[Work, _State] = {}
        self._spoke = time.monotonic()
        self._live: Any = None

    def follow(self, updates: Iterable[Update | None]) -> Generator[Update | None, None, None]:
        """Hands an executor's updates on, and shows them meanwhile."""
        self._spoke = time.monotonic()
        try:
            for update in updates:
                if isinstance(update, Started):
                    self._running[update.work] = _State()
                elif isinstance(update, Progressed):
                    self._note(update.work, update.events)
                elif isinstance(update, Ended):
                    self._running.pop(update.work, None)
                yield update
                self._show()
        finally:
            if self._live:
                self._live.stop()
                self._live = None

    def judged(self, trial: Trial, judgement: Judgement) -> None:
        self.done += 1
        count = f"[{self.done:>{len(str(self.total))}}/{self.total}]" if self._counting else " "
        fault = f": {wording.place(judgement.fault)}" if judgement.fault else ""
        line = f"{count} {judgement.verdict:<12} {wording.title(trial)}"
        say(line + fault if len(line + fault) <= _WIDTH else line)
        self._spoke = time.monotonic()

    def _note(self, work: Work, news: list[News]) -> None:
        state, limit = self._running[work], work.spec.train.step_limit
        for event in news:
            if isinstance(event, Doing):
                state.activity = event.activity
            elif isinstance(event, Stepped):
                step = f"step {event.step + 1}/{limit}" if limit else f"step {event.step + 1}"
                state.step = f"{step}, loss {event.record.loss:.4g}"

    def _show(self) -> None:
        if self._live or (is_shown() and sys.stderr.isatty()):
            self._draw()
        elif time.monotonic() - self._spoke > _HEARTBEAT:
            self._spoke = time.monotonic()
            say("\n".join(self._lines()))

    def _lines(self) -> list[str]:
        lines = [f"  {work.title}: {state}" for work, state in list(self._running.items())[:_SHOWN]]
        done = f"{self.done} of {self.total} done, " if self._counting else ""
        return [f"{done}{len(self._running)} running", *lines]

    def _draw(self) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        if self._live is None:
            self._live = Live(
                console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=4
            )
            self._live.start()
        self._live.update(Text(hidden("\n".join(self._lines())), no_wrap=True, overflow="ellipsis"))
