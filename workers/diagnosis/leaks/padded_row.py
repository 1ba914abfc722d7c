"""Takes the padding off one row of a batch, or fills it with other values."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from .differences import altered, differs, largest, moved
from .paddings import Padding
from .passes import Seen
from .sequences import counts_positions, is_a_mask
from .study import Changes, Experiment, Study, Unclear


class PaddedRow:
    """The batch's shortest, as far as any of its tensors of one length is real."""

    def __init__(self, study: Study, paddings: list[Padding]) -> None:
        self._study, self._all = study, paddings
        self.padding = min(paddings, key=lambda each: (not each.is_given, not each.told_by))
        lengths = torch.stack([each.lengths for each in paddings]).amax(0)
        self._layout, self._row = self.padding.layout, int(lengths.where(lengths > 1, 2**62).argmin())
        self.length = int(lengths[self._row])

    def _axes_of(self, name: str, values: Tensor) -> tuple[int | None, list[int]]:
        """That of its rows, and those of its positions, of which a mask may have two."""
        layout = self._layout
        likely = (1, 0) if layout.time_first else (0,)
        rows = next((dim for dim in likely if values.shape[dim : dim + 1] == (layout.rows,)), None)
        timed = [
            dim for dim, size in enumerate(values.shape) if abs(size - layout.length) <= 1 and dim != rows
        ]
        known = [each.axis for each in self._all if each.name == name]
        return rows, known or (timed if is_a_mask(values) else timed[:1])

    def _of_this_row(self) -> Iterator[tuple[str, Tensor, list[int], bool]]:
        """Each tensor with its axes of positions, and whether the batch has it flattened."""
        layout = self._layout
        for name, tensor in self._study.tensors.items():
            is_flat = tensor.dim() == 1 and len(tensor) in [
                layout.rows * (layout.length + n) for n in (-1, 0, 1)
            ]
            if is_flat:
                tensor = tensor.view((-1, layout.rows) if layout.time_first else (layout.rows, -1))
            rows, timed = self._axes_of(name, tensor)
            yield name, tensor if rows is None else tensor.narrow(rows, self._row, 1), timed, is_flat

    def alone(self, length: int) -> Changes:
        """Every tensor with only this row, and only so many positions."""
        changes, cut = {}, self._layout.length - length
        for name, values, timed, is_flat in self._of_this_row():
            for dim in timed:
                values = values.narrow(dim, cut if self.padding.on_the_left else 0, values.shape[dim] - cut)
            changes[name] = values.flatten() if is_flat else values.contiguous()
        return changes

    @cached_property
    def loses(self) -> list[Tensor]:
        """Tensors that are as long by chance, as a translation's targets may be, and so lose real values."""
        found, cut, padded = [], self._layout.length - self.length, {each.name for each in self._all}
        for name, values, timed, _ in self._of_this_row():
            if timed and name not in padded and not (is_a_mask(values) or counts_positions(values)):
                along = values.movedim(timed[0], 0)
                end = along[:cut] if self.padding.on_the_left else along[-cut:]
                is_ignored = not end.is_floating_point() and bool((end < 0).all())
                if not (is_ignored or (cut > 1 and (end == end[0]).all())):
                    found.append(self._study.tensors[name])
        return found

    @property
    def loses_an_input(self) -> bool:
        return not all(map(self._study.is_a_target, self.loses))

    def _overlap(self, short: Tensor, long: Tensor) -> Tensor | None:
        if short.dim() != long.dim() or any(a > b for a, b in zip(short.shape, long.shape, strict=True)):
            return None
        left = self.padding.on_the_left
        return long[
            tuple(slice(b - a, b) if left else slice(a) for a, b in zip(short.shape, long.shape, strict=True))
        ]

    def effects(self, short: Seen, long: Seen) -> list[Tensor]:
        pairs = zip(_results(short), _results(long), strict=False)
        return [moved(one, kept) for one, other in pairs if (kept := self._overlap(one, other)) is not None]

    def shortened(self) -> Experiment:
        def effect(short: Seen, padded: Seen) -> float:
            whole = _results(self._study.first)
            sizes = [
                (one.numel() * self._layout.rows, other.numel())
                for one, other in zip(_results(padded), whole, strict=False)
            ]
            if not sizes or all(one > other for one, other in sizes):
                raise Unclear("The step does not run on one row of its batch.")
            return max(map(largest, self.effects(short, padded)), default=0.0)

        def spoils(short: Tensor, padded: Tensor) -> bool | None:
            kept = self._overlap(short, padded)
            return None if kept is None else bool(differs(short, kept).any())

        return Experiment(self.alone(self._layout.length), effect, spoils, start=self.alone(self.length))

    def refill(self, tensors: Changes, where: Tensor) -> Changes:
        name, axis = self.padding.name, self.padding.axis
        values = altered(tensors[name].transpose(axis, 1), where)
        return {name: values.transpose(axis, 1).contiguous()}

    def _real_of(self, count: int) -> int:
        """Of fewer outputs than inputs, the last real one may cover some padding."""
        return max(0, self.length * count // self._layout.length - (count < self._layout.length))

    def refilled(self) -> Experiment:
        """For a model of a fixed length, and for 16 bits, where another length rounds otherwise."""
        layout, real = self._layout, self.padding.real

        def effect(then: Seen, now: Seen) -> float:
            sizes = []
            for one, other in zip(_results(then), _results(now), strict=False):
                changes = moved(one, other)
                folded = layout.folded(changes.flatten())
                if changes.shape == (layout.rows,):
                    sizes.append(float(changes[self._row]))
                elif folded is not None and folded.shape[1] <= layout.length:
                    own = folded[self._row].flip(0) if self.padding.on_the_left else folded[self._row]
                    sizes.append(largest(own[: self._real_of(len(own))]))
            return max(sizes, default=0.0)

        where = ~real & (torch.arange(layout.rows) == self._row)[:, None]

        def spoils(then: Tensor, now: Tensor) -> bool | None:
            if then.shape != now.shape or then.dim() < 2:
                return None
            along = (differs(then, now).movedim(axis, 0).flatten(1).any(1) for axis in range(then.dim()))
            return all(
                (each.flip(0) if self.padding.on_the_left else each)[: self._real_of(len(each))].any()
                for each in along
                if len(each) != layout.rows and self._real_of(len(each))
            )

        return Experiment(self.refill(self._study.tensors, where), effect, spoils)

    def is_scored_in_its_padding(self) -> bool:
        layout, pads = self._layout, ~self.padding.real
        folded = [
            layout.folded(each.counted.flatten())
            for each in self._study.first.scored
            if each.counted is not None
        ]
        return any(
            each is not None
            and 0 <= layout.length - each.shape[1] <= 1
            and bool((each & pads[:, : each.shape[1]]).any())
            for each in folded
        )


def _results(seen: Seen) -> list[Tensor]:
    return [outputs[0] for outputs in seen.outputs] or [each.predictions for each in seen.scored]
