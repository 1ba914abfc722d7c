"""Changes a row's inputs from one target on, which no prediction up to that target may notice."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import torch
from torch import Tensor

from ...schema.vocabulary import Mistake
from .differences import altered, largest, leaves_its_places, moved
from .passes import Seen
from .sequences import Layout, Shift, Track, shifts_of
from .study import Changes, Experiment, Study, Unclear

_CUTS = (0.62, 0.97, 0.23)  # shares of the positions that count; uneven, so as to fall inside any block


@dataclass(frozen=True)
class Cuts:
    """For one track, with every input that holds its targets."""

    study: Study
    track: Track
    shifts: tuple[Shift, ...]

    @property
    def by(self) -> int:
        return max(shift.by for shift in self.shifts)

    def changes(self, first: int, last: int | None = None) -> Changes:
        """To the inputs that are the targets of those positions."""
        changes, layout = {}, self.track.layout
        for shift in self.shifts:
            given = self.study.tensors[shift.name]
            tensor = layout.by_rows(given)
            places = torch.arange(tensor.shape[1]) - shift.by
            where = ((places >= first) & (places <= (len(places) if last is None else last))).expand(
                layout.rows, -1
            )
            if shift.column is not None:
                where = where[..., None] & (torch.arange(tensor.shape[2]) == shift.column)
            other = layout.by_rows(altered(tensor, where, self.study.first.pad_ids))
            changes[shift.name] = other.reshape(given.shape).contiguous()
        return changes

    def effects(self, then: Seen, now: Seen) -> Tensor:
        """On each position that counts, over all rows."""
        return (moved(self.track.read(then), self.track.read(now)) * self.track.counted).amax(0)

    def experiment(self, at: int, only_its_own: bool = False) -> Experiment:
        def effect(then: Seen, now: Seen) -> float:
            return largest(self.effects(then, now)[at if only_its_own else 0 : at + 1])

        layout = self.track.layout
        changed = torch.arange(layout.length) >= max(at + self.by, at + 1)
        spoils = partial(leaves_its_places, changed=changed, others=layout.rows)
        return Experiment(self.changes(at, at if only_its_own else None), effect, spoils)

    def places(self) -> Iterator[int]:
        last = min(
            self.track.layout.by_rows(self.study.tensors[shift.name]).shape[1] - shift.by
            for shift in self.shifts
        )
        counted = [
            place for place in self.track.counted.any(0).nonzero().flatten().tolist() if 0 < place < last
        ]
        yield from dict.fromkeys(counted[int(share * len(counted))] for share in _CUTS if counted)


@dataclass(frozen=True)
class Tried:
    cuts: Cuts
    experiments: dict[int, Experiment]


def cuts_of(study: Study) -> list[Tried]:
    """An input that holds the targets unshifted counts only where no shifted one is read."""
    if isinstance(name := study.promises.get(Mistake.FUTURE), str):
        return [_tried(_promised(study, name))]
    shifts, found = study.once(shifts_of), []
    for number in dict.fromkeys(shift.track.number for shift in shifts):
        own = [shift for shift in shifts if shift.track.number == number]
        found += _first_that_is_read(
            study, [s for s in own if s.track.layout.time_first == own[0].track.layout.time_first]
        )
    return found


def _first_that_is_read(study: Study, shifts: list[Shift]) -> list[Tried]:
    groups = [[s for s in shifts if s.by > 0], *([s] for s in shifts if s.by <= 0)]
    for group in filter(None, groups):
        tried = _tried(Cuts(study, group[0].track, tuple(group)))
        for experiment in list(tried.experiments.values())[:1]:
            if largest(tried.cuts.effects(*study.pair(experiment, study.policy))) > 0:
                return [tried]
    return []


def _tried(cuts: Cuts) -> Tried:
    return Tried(cuts, {at: cuts.experiment(at) for at in cuts.places()})


def _promised(study: Study, name: str) -> Cuts:
    if study.first.by_position is None:
        raise Unclear(f"No module's output has a vector for each position of {name}.")
    rows, length = study.tensors[name].shape[:2]
    track = Track(Layout(rows, length), attrgetter("by_position"), torch.ones(rows, length, dtype=torch.bool))
    return Cuts(study, track, (Shift(track, name, 1),))
