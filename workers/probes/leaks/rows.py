"""Whether one row's output depends on the other rows of its batch."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...diagnosis.leaks.differences import altered, differs, largest, leaves_its_places, moved
from ...diagnosis.leaks.paddings import paddings_of
from ...diagnosis.leaks.passes import Seen
from ...diagnosis.leaks.sequences import content, shifts_of
from ...diagnosis.leaks.study import Changes, Experiment, Leak, Study, Unclear
from ...schema.records import Reach
from ...schema.vocabulary import Mistake
from . import DRAWN, LeakProbe, Verdicts, reach_of, share

_VIEWS = 4  # columns that stand for one row, in a loss over pairs


class Rows(LeakProbe):
    check = Mistake.ROWS

    def examine(self, study: Study) -> Verdicts:
        if not (data := content(study)):
            return None
        first = next(iter(data.values()))
        axis, is_known = _axis_of(study, first)
        rows = _Rows(study, axis, first.shape[axis])
        is_a_graph = any(
            each.shape == (rows.count,) * 2 and each.is_floating_point() for each in study.tensors.values()
        )
        if rows.count < 2 or (is_a_graph and first.shape != (rows.count,) * 2 and first.dim() == 2):
            return None
        if not _results(study.first):
            raise Unclear(
                "The model gives only its loss, and computes that with no loss function of torch's."
            )
        if (leak := study.leak_in([rows.experiment()]) or _by_its_mask(study)) is None:
            return []
        message = (
            f"Changing one row changes the outputs of other rows by up to {share(leak.size)}. A prediction "
            "then depends on what it is batched with, and on the size of the batch."
        )
        is_meant = bool(leak.crossing and (leak.crossing.by_statistic or leak.crossing.by_constant))
        if not is_known and self._may_be_time(study, first):
            message += (
                " That is as it should be if the first dimension is time, which the batch does not show."
            )
            is_meant = True
        cure = (
            "Check which dimension this op takes for the batch: batch_first, dim=, or a view for a transpose."
        )
        return [self.verdict_on(leak, message, cure, partial(rows.drawn, leak), not is_meant)]

    @staticmethod
    def _may_be_time(study: Study, first: Tensor) -> bool:
        """One sequence with no batch, or several whose second dimension keeps them apart."""
        if first.dim() == 2 and first.is_floating_point():
            return len(study.first.scored) == 0 or any(
                each.targets.is_floating_point() for each in study.first.scored
            )
        other = _Rows(study, 1, first.shape[1])
        has_both = all(each.numel() % first.shape[:2].numel() == 0 for each in _results(study.first))
        then, now = study.pair(other.experiment(), study.policy)
        confined = (
            other.spoils(one, two) is False for one, two in zip(_results(then), _results(now), strict=True)
        )
        return has_both and all(confined)


class _Rows:
    def __init__(self, study: Study, axis: int, count: int, changed: int | None = None) -> None:
        self._study, self._axis, self.count = study, axis, count
        self._changed = torch.arange(count) == ((count - 1) // 2 if changed is None else changed)

    def _changes(self, rows: Tensor) -> Changes:
        study, axis = self._study, self._axis
        return {
            name: altered(tensor.transpose(0, axis), rows, study.first.pad_ids)
            .transpose(0, axis)
            .contiguous()
            for name, tensor in content(study).items()
            if tensor.shape[axis] == self.count
        }

    def spoils(self, then: Tensor, now: Tensor) -> bool | None:
        return leaves_its_places(then, now, self._changed, None)

    def _is_of_pairs(self, then: Tensor, now: Tensor) -> bool:
        """Each row's score against each other, as a contrastive loss has them."""
        different = differs(then, now).reshape(-1, then.shape[-1])
        is_its_own = different.float().mean(1) > 0.5
        columns = int(different[~is_its_own].any(0).sum())
        return int(is_its_own.sum()) * self.count <= len(different) and columns <= min(
            _VIEWS, then.shape[-1] / 2
        )

    def _by_row(self, then: Tensor, now: Tensor) -> Tensor:
        changes = moved(*(each if each.dim() > 1 else each[:, None] for each in (then, now)))
        if changes.numel() % self.count:
            return changes.amax().expand(self.count)
        if self._axis:
            return changes.reshape(-1, self.count).amax(0)
        return changes.reshape(self.count, -1).amax(1)

    def experiment(self) -> Experiment:
        def effect(then: Seen, now: Seen) -> float:
            pairs = zip(_results(then), _results(now), strict=False)
            mixed = [pair for pair in pairs if self.spoils(*pair) and not self._is_of_pairs(*pair)]
            return max((largest(self._by_row(*pair)[~self._changed]) for pair in mixed), default=0.0)

        return Experiment(self._changes(self._changed), effect, self.spoils)

    def drawn(self, leak: Leak) -> Reach:
        study, places = self._study, range(min(self.count, DRAWN))
        then = _results(study.unchanged(leak.policy))[-1]
        changed = (study.see(self._changes(torch.arange(self.count) == row), leak.policy) for row in places)
        effects = (self._by_row(then, _results(now)[-1])[: len(places)] for now in changed)
        return reach_of("row", places, effects, lambda output, given: output != given)


def _by_its_mask(study: Study) -> Leak | None:
    """A row may be given another's mask, as where masks are repeated for the heads in the wrong order."""
    for padding in [each for each in study.once(paddings_of) if each.is_given][:1]:
        layout, mask = padding.layout, study.tensors[padding.told_by]
        shortest, longest = int(padding.lengths.argmin()), int(padding.lengths.argmax())
        if len(mask) == layout.rows and layout.rows != layout.length:
            changes = {padding.told_by: mask.index_copy(0, torch.tensor([shortest]), mask[longest, None])}
            experiment = _Rows(study, int(layout.time_first), layout.rows, shortest).experiment()
            with suppress(Unclear):  # as where lengths must be sorted
                # In evaluation mode, as other lengths may draw other random numbers.
                return study.leak_in([replace(experiment, changes=changes, start={})])
    return None


def _results(seen: Seen) -> list[Tensor]:
    """The model's own, as a loss may well mix them."""
    return [outputs[0] for outputs in seen.outputs] or [each.predictions for each in seen.scored[:1]]


def _axis_of(study: Study, first: Tensor) -> tuple[int, bool]:
    """That of the rows, and whether the batch shows it."""
    layouts = [shift.track.layout for shift in study.once(shifts_of) if shift.by > 0]
    layouts += [each.layout for each in study.once(paddings_of) if each.told_by] if not layouts else []
    if layouts:
        return int(layouts[0].time_first), True
    counts = {len(each.targets) for each in study.first.scored if each.targets.dim()}
    if first.shape[0] != first.shape[1] and first.shape[1] in counts:
        return 1, True
    return 0, False
