"""Whether padding changes the outputs, or the loss, at real positions."""

import math
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from ...diagnosis.leaks.differences import altered, differs, largest, moved
from ...diagnosis.leaks.paddings import Padding, paddings_of
from ...diagnosis.leaks.passes import Seen
from ...diagnosis.leaks.sequences import is_a_mask
from ...diagnosis.leaks.study import Changes, Experiment, Leak, Study, Unclear
from ...diagnosis.origins import Site
from ...schema import thresholds
from ...schema.records import Fault, Finding, Reach
from ...schema.vocabulary import Mistake
from . import DRAWN, LeakProbe, Verdicts, reach_of, share

_SO = "A row's result then depends on the lengths of the others, and differs when it is served alone."
_CURE = "Give this op the mask, or zero the padded positions just before it."


class Paddings(LeakProbe):
    """A row is set beside itself without its padding, which also shows a leak of its mere amount."""

    check = Mistake.PADDING

    def examine(self, study: Study) -> Verdicts:
        paddings, looked = study.once(paddings_of), False
        for layout in dict.fromkeys(each.layout for each in paddings):
            row = _Row(study, [each for each in paddings if each.layout == layout])
            if row.length < layout.length:
                looked = True
                if found := self._judged(study, row):
                    return [found]
        return [] if looked else None

    def _judged(self, study: Study, row: "_Row") -> Finding | Fault | None:
        padding, refilled = row.padding, [row.refilled()] if row.padding.is_given else []
        try:
            shortened = row.shortened()
            leak = study.leak_in([shortened])
        except Unclear as reason:
            if not refilled:
                raise Unclear(
                    f"{padding.name} has no mask, and its padding cannot be cut off. {reason}"
                ) from None
            shortened, leak = None, study.leak_in(refilled)
        if shortened and not leak and study.policy is not study.replayer.fp32:
            with suppress(Unclear):  # what fp32 shows by this is only that the padding's value is relied on
                leak = study.leak_in(refilled)
            leak = leak if leak and leak.policy is study.policy else None
        if leak is None:
            return self._of_the_loss(study, row, shortened) if shortened else None
        message = f"Padding changes the outputs at real positions by up to {share(leak.size)}. {_SO}"
        if not padding.told_by:
            message += f" Nothing in the run masks the end of {padding.name}, so it may be no padding."
        # Padding on the left moves the positions, which some accept.
        is_a_fault = bool(padding.told_by) and not (padding.on_the_left and not study.leak_in(refilled))
        return self.verdict_on(leak, message, _CURE, partial(row.drawn, leak), is_a_fault)

    def _of_the_loss(self, study: Study, row: "_Row", shortened: Experiment) -> Finding | None:
        short, padded = study.pair(shortened, study.replayer.fp32)
        if short.loss is None or padded.loss is None or not math.isfinite(short.loss + padded.loss):
            return None
        size = abs(padded.loss - short.loss) / max(abs(short.loss), 1e-12)
        if size <= thresholds.LEAK_WHEN_RESIZED or not row.padding.told_by:
            return None
        counts = zip(short.scored, padded.scored, strict=False)
        site = next((b.site for a, b in counts if a.targets.numel() != b.targets.numel()), Site())
        return self.finding(
            site,
            f"A row's loss is {padded.loss:.4g} with its padding and {short.loss:.4g} without, though its "
            "outputs are the same. So padding is scored, or counted in the mean.",
            "Leave the padded positions out of the loss, as by ignore_index, and divide by the real ones.",
            size > thresholds.PADDED_LOSS or row.is_scored_in_its_padding(),
        )


class _Row:
    """The batch's shortest, as far as any of its tensors of one length is real."""

    def __init__(self, study: Study, paddings: list[Padding]) -> None:
        self._study, self._all = study, paddings
        self.padding = min(paddings, key=lambda each: (not each.is_given, not each.told_by))
        lengths = torch.stack([each.lengths for each in paddings]).amax(0)
        self._layout, self._row = self.padding.layout, int(lengths.where(lengths > 1, 2**62).argmin())
        self.length = int(lengths[self._row])

    def _alone(self, length: int) -> Changes:
        """Every tensor with only this row, and only so many positions."""
        layout, changes = self._layout, {}
        axes = {each.name: each.axis for each in self._all}
        near = (layout.length, layout.length - 1, layout.length + 1)
        for name, tensor in self._study.tensors.items():
            is_flat = tensor.dim() == 1 and len(tensor) in [layout.rows * each for each in near]
            values = (
                tensor.view((-1, layout.rows) if layout.time_first else (layout.rows, -1))
                if is_flat
                else tensor
            )
            fitting = [dim for dim, size in enumerate(values.shape[:2]) if size == layout.rows]
            row_axis = next(
                (dim for dim in fitting[:: -1 if layout.time_first else 1] if dim <= layout.time_first), None
            )
            timed = [dim for dim, size in enumerate(values.shape) if size in near and dim != row_axis]
            timed = [axes[name]] if name in axes else timed if is_a_mask(values) else timed[:1]
            for dim in timed:
                cut = layout.length - length
                values = values.narrow(dim, cut if self.padding.on_the_left else 0, values.shape[dim] - cut)
            values = values if row_axis is None else values.narrow(row_axis, self._row, 1)
            changes[name] = values.flatten() if is_flat else values.contiguous()
        return changes

    def _overlap(self, short: Tensor, long: Tensor) -> Tensor | None:
        if short.dim() != long.dim() or any(a > b for a, b in zip(short.shape, long.shape, strict=True)):
            return None
        left = self.padding.on_the_left
        return long[
            tuple(slice(b - a, b) if left else slice(a) for a, b in zip(short.shape, long.shape, strict=True))
        ]

    def _effects(self, short: Seen, long: Seen) -> list[Tensor]:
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
            return max(map(largest, self._effects(short, padded)), default=0.0)

        def spoils(short: Tensor, padded: Tensor) -> bool | None:
            kept = self._overlap(short, padded)
            return None if kept is None else bool(differs(short, kept).any())

        return Experiment(self._alone(self._layout.length), effect, spoils, start=self._alone(self.length))

    def _refill(self, tensors: Changes, where: Tensor) -> Changes:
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
                if changes.shape == (layout.rows,):
                    sizes.append(float(changes[self._row]))
                elif (folded := layout.folded(changes.flatten())) is not None and folded.shape[
                    1
                ] <= layout.length:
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

        return Experiment(self._refill(self._study.tensors, where), effect, spoils)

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

    def drawn(self, leak: Leak) -> Reach | None:
        """Stretches of the row, of which a real one is changed, and one of padding is added."""
        study, layout, start = self._study, self._layout, leak.experiment.start
        if start is None or self.padding.on_the_left:
            return None
        short = study.see(start, leak.policy, True)
        outputs = self._effects(short, short)[0].flatten()
        width = max(1, round(self.length / len(outputs)))
        if len(outputs) < 2 or len(outputs) > self.length:
            return None
        places = [
            p
            for p in range(self.length - DRAWN // 2 * width, self.length + DRAWN // 2 * width, width)
            if 0 <= p < layout.length
        ]
        effects, before = [], short
        for place in places:
            if place < self.length:
                where = (torch.arange(self.length) - place).div(width, rounding_mode="floor") == 0
                then, now = short, study.see(start | self._refill(start, where[None]), leak.policy, True)
            else:
                then, now = (
                    before,
                    study.see(self._alone(min(layout.length, place + width)), leak.policy, True),
                )
                before = now
            changes = next(iter(self._effects(then, now)), outputs).flatten()
            at = [len(outputs) - (self.length - each) // width for each in places]
            effects.append(torch.stack([changes[i] if 0 <= i < len(outputs) else changes[0] * 0 for i in at]))
        return reach_of("position", places, effects, lambda output, given: given >= self.length)


def _results(seen: Seen) -> list[Tensor]:
    return [outputs[0] for outputs in seen.outputs] or [each.predictions for each in seen.scored]
