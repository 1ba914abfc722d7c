"""Sets a watched run against the earlier run of its folder that it goes on from."""

from contextlib import suppress
from pathlib import Path

from ..errors import InputError
from ..judging.parting import Parting, parting_of
from ..judging.results import Result, Results
from ..store import Store
from .folder import EARLIER

_MOST_RUNS = 8  # that are looked through, as a job may die before it has made a checkpoint
_FOLLOWED_STEPS, _STEPS_OF_DOUBT = 128, 64


class Resume:
    def __init__(self, folder: Path) -> None:
        self.step: int | None = None  # that it resumes
        self.lost: list[str] = []
        self._folder = folder
        self._earlier: tuple[str, Result] | None = None
        self._told: set[str] = set()
        self._is_settled = False

    def news(self, result: Result) -> list[str]:
        """What can be said now, and was not before. Some losses show only after a few steps."""
        marks, steps = result.measured.marks, result.measured.step_count
        if self._is_settled or not (marks and marks.columns):
            return []
        has_ended = bool(result.measured.watched and result.measured.watched.ended)
        if self._earlier is None and (unknown := self._find(result)) is not None:
            self._is_settled = True
            return unknown
        assert self._earlier
        name, parting = self._earlier[0], parting_of(self._earlier[1], result)
        lines = {"resumes": f"This run resumes the one in {name} at step {parting.resumed_at:,}."}
        for found in parting.differences:
            if has_ended or steps >= _STEPS_OF_DOUBT or not found.in_doubt:
                lines[found.aspect.name] = f"After the resume, at step {found.step:,}: {found.message}"
                self.lost += [] if found.aspect.name in self._told else [lines[found.aspect.name]]
        self.step, self._is_settled = parting.resumed_at, has_ended or steps >= _FOLLOWED_STEPS
        if self._is_settled:
            lines |= _last_words(parting)
            self._earlier = None
        new = [line for key, line in lines.items() if key not in self._told]
        self._told |= lines.keys()
        return new

    def _find(self, result: Result) -> list[str] | None:
        """None once it is found. Otherwise what there is to say."""
        numbers = [int(path.name) for path in self._folder.glob(f"{EARLIER}/*") if path.name.isdecimal()]
        for number in sorted(numbers, reverse=True)[:_MOST_RUNS]:
            with suppress(InputError):
                for earlier in Results(Store(self._folder / EARLIER / str(number))).finished:
                    if parting_of(earlier, result).resumed == "new":
                        self._earlier = f"{EARLIER}/{number}", earlier
                        return None
        assert result.measured.marks
        if numbers and next(result.measured.marks.steps()).states:
            return [
                "This run starts with an optimizer's state, but no earlier run of its folder has a "
                "fingerprint of its weights. What its checkpoint lost was not checked."
            ]
        return []


def _last_words(parting: Parting) -> dict[str, str]:
    lines = {reason: f"Not checked after the resume: {reason}" for reason in parting.unseen}
    if not parting.first:
        lines["kept"] = "As far as the two runs can be compared, the checkpoint kept everything."
    return lines
