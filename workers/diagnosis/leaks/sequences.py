"""Reads a batch as rows of positions: its content, its predictions, and which targets are inputs shifted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...schema import thresholds
from ..origins import Site
from .passes import Scored, Seen
from .study import Study

_SHIFTS = (1, 0, 2, -1, 3, 4)  # the likeliest first
_FEWEST_PAIRS, _MOST_COLUMNS = 6, 64


@dataclass(frozen=True)
class Layout:
    rows: int
    length: int
    time_first: bool = False
    has_streams: bool = False  # several for each row, as of codebooks, which count as rows of their own
    channels_first: bool = False

    def by_rows(self, tensor: Tensor) -> Tensor:
        """Rows first. Unless it has streams, that is its own inverse."""
        if self.has_streams and tensor.dim() == 3 and not tensor.is_floating_point():
            return tensor.flatten(0, 1)
        return tensor.transpose(0, 1) if self.time_first else self.channels_last(tensor)

    def channels_last(self, tensor: Tensor) -> Tensor:
        return tensor.mT if self.channels_first and tensor.dim() == 3 else tensor

    def fits(self, tensor: Tensor) -> bool:
        return tensor.dim() > 1 and self.by_rows(tensor).shape[0] == self.rows

    def folded(self, items: Tensor) -> Tensor | None:
        """One item for each position, however they were flattened, as rows."""
        if len(items) % self.rows or len(items) < 2 * self.rows:
            return None
        if self.time_first:
            return items.unflatten(0, (-1, self.rows)).transpose(0, 1)
        return items.unflatten(0, (self.rows, -1))


@dataclass(frozen=True)
class Track:
    """A prediction for each position."""

    layout: Layout
    read: Callable[[Seen], Tensor]  # as rows, positions and features
    counted: Tensor
    targets: Tensor | None = None
    site: Site = field(default_factory=Site)
    number: int = -1  # of the loss function's call


@dataclass(frozen=True)
class Shift:
    """The target at each position is the input `name`, so many positions on."""

    track: Track
    name: str
    by: int
    column: int | None = None  # if only one of its features is predicted. Others may be known ahead


def is_a_mask(tensor: Tensor) -> bool:
    """Of zeros and one other value, or of a bias that hides. Ids that are 0 or 1 pass for one."""
    if tensor.is_floating_point():
        return bool(((tensor == 0) | (tensor == 1) | (tensor < -1e3)).all())
    return tensor.dtype == torch.bool or bool(((tensor == 0) | (tensor == 1)).all())


def counts_positions(tensor: Tensor) -> bool:
    """It goes up by one from 0, and may start again."""
    if tensor.is_floating_point() or tensor.dtype == torch.bool or tensor.dim() == 0 or tensor.shape[-1] < 2:
        return False
    rises = tensor[..., 1:] - tensor[..., :-1] == 1
    return bool(rises.any() and (rises | (tensor[..., 1:] <= 1)).all() and (tensor[..., 0] <= 1).all())


def content(study: Study) -> dict[str, Tensor]:
    """The batch's data, without its masks, positions and lengths."""
    return {
        name: tensor
        for name, tensor in study.tensors.items()
        if tensor.dim() > 1 and tensor.numel() and not tensor.is_complex()
        if not (is_a_mask(tensor) or counts_positions(tensor))
    }


def layouts_of(tensor: Tensor) -> Iterator[Layout]:
    one, other = tensor.shape[:2]
    yield from (each for each in (Layout(one, other), Layout(other, one, True)) if each.length > 2)


def tracks_of(study: Study, layout: Layout) -> list[Track]:
    """Those that a loss function scores, or else the model's outputs that have the batch's shape."""

    def predictions(seen: Seen, index: int, ids: bool) -> Tensor:
        return layout.folded(_items(seen.scored[index].predictions, layout, ids))  # type: ignore[return-value]

    tracks = []
    for index, scored in enumerate(study.first.scored):
        ids = not scored.targets.is_floating_point()
        if (ids or scored.targets.shape == scored.predictions.shape) and _is_by_position(scored, layout, ids):
            items = scored.targets.flatten() if ids else _items(scored.targets, layout, ids)
            targets = layout.folded(items)
            assert targets is not None
            counted = targets >= 0 if ids else torch.ones(targets.shape[:2], dtype=torch.bool)
            if scored.counted is not None and scored.counted.numel() == len(items):
                counted = layout.folded(scored.counted.flatten())  # type: ignore[assignment]
            tracks.append(
                Track(
                    layout, partial(predictions, index=index, ids=ids), counted, targets, scored.site, index
                )
            )
    outputs = [] if tracks else outputs_of(study, layout)
    return tracks or [_with_its_targets(study, track) for track in outputs]


def _with_its_targets(study: Study, track: Track) -> Track:
    """Where the loss is given only some of the output's vectors, in their order."""
    vectors = track.layout.by_rows(track.read(study.first)).flatten(0, 1)[:, :4].tolist()
    for number, scored in enumerate(study.first.scored):
        if scored.predictions.dim() == 2 and scored.targets.dim() == 1:
            waiting, targets = enumerate(vectors), torch.full((len(vectors),), -1)
            places = [
                next((i for i, v in waiting if v == own), -1) for own in scored.predictions[:, :4].tolist()
            ]
            if places and min(places) >= 0:
                targets[places] = scored.targets.long()
                folded: Any = track.layout.folded(targets)
                return Track(track.layout, track.read, folded >= 0, folded, scored.site, number)
    return track


def outputs_of(study: Study, layout: Layout) -> list[Track]:
    def output(seen: Seen, call: int, index: int) -> Tensor:
        return layout.by_rows(seen.outputs[call][index])

    return [
        Track(layout, partial(output, call=call, index=index), torch.ones(layout.rows, layout.length).bool())
        for call, outputs in enumerate(study.first.outputs)
        for index, each in enumerate(outputs)
        if each.dim() == 3 and layout.by_rows(each).shape[:2] == (layout.rows, layout.length)
    ][-1:]


def _items(values: Tensor, layout: Layout, ids: bool) -> Tensor:
    if not ids:
        values = layout.channels_last(values)
    has_features = ids or values.dim() > 2
    return values.reshape(-1, values.shape[-1] if has_features else 1)


def _is_by_position(scored: Scored, layout: Layout, ids: bool) -> bool:
    items = _items(scored.predictions, layout, ids)
    return len(items) <= layout.rows * (layout.length + 1) and layout.folded(items) is not None


def shifts_of(study: Study) -> list[Shift]:
    def under(name: str, layout: Layout) -> list[Shift]:
        inputs = layout.by_rows(study.tensors[name])
        tracks = tracks_of(study, layout)
        found = [Shift(each, name, by) for track in tracks for each, by in _aligned(study, track, inputs)]
        return found or [shift for track in tracks for shift in _of_one_column(track, name, inputs)]

    found = []
    for name, tensor in study.tensors.items():
        if tensor.dim() in (2, 3) and tensor.dtype != torch.bool and not counts_positions(tensor):
            streams = tensor.dim() == 3 and not tensor.is_floating_point()
            merged = [Layout(tensor.shape[:2].numel(), tensor.shape[2], has_streams=True)] if streams else []
            own = [shift for layout in (*merged, *layouts_of(tensor)) for shift in under(name, layout)]
            if not own and tensor.is_floating_point() and tensor.shape[-1] > 2:
                own = under(name, Layout(len(tensor), tensor.shape[-1], channels_first=True))
            found += own
    return found


def _aligned(study: Study, track: Track, inputs: Tensor) -> Iterator[tuple[Track, int]]:
    if track.targets is not None:
        if (by := shift_between(inputs, track.targets, track.counted)) is not None:
            yield track, by
        return
    # The loss is not one of torch's, so its targets are sought in the batch.
    for each in study.tensors.values():
        if (
            each.dim() == 2
            and each.dtype != torch.bool
            and (targets := track.layout.by_rows(each)).shape == inputs.shape
        ):
            counted = ~torch.isin(targets, torch.tensor(list(study.first.pad_ids))) & (targets >= 0)
            if not each.is_floating_point() and shift_between(inputs, targets, counted) == 1:
                yield Track(track.layout, track.read, counted, targets), 1


def _of_one_column(track: Track, name: str, inputs: Tensor) -> list[Shift]:
    targets = track.targets
    if targets is None or not (inputs.is_floating_point() and inputs.dim() == targets.dim() == 3):
        return []
    columns = range(min(inputs.shape[2], _MOST_COLUMNS)) if inputs.shape[2] > targets.shape[2] else ()
    shifts = {
        column: shift_between(inputs[..., column], targets[..., 0], track.counted) for column in columns
    }
    return [Shift(track, name, by, column) for column, by in shifts.items() if by][:1]


def shift_between(inputs: Tensor, targets: Tensor, counted: Tensor) -> int | None:
    """Where the documents of a packed row meet, a target is no input. So most need to agree, and not all."""
    if inputs.is_floating_point() != targets.is_floating_point():
        return None
    inputs, targets = (each.reshape(*each.shape[:2], -1) for each in (inputs, targets))
    if inputs.shape[2] != targets.shape[2]:
        return None
    telling = counted.clone()
    telling[:, 1:] &= (targets[:, 1:] != targets[:, :-1]).any(-1)  # a run of one value fits any shift
    shares = {}
    for by in _SHIFTS:
        start, end = max(0, -by), min(targets.shape[1], inputs.shape[1] - by)
        equal = (
            (targets[:, start:end] == inputs[:, start + by : end + by]).all(-1)
            if end > start
            else telling[:, :0]
        )
        compared = equal[telling[:, start : start + equal.shape[1]]]
        shares[by] = float(compared.float().mean()) if len(compared) >= _FEWEST_PAIRS else 0.0
    best = max(shares, key=lambda by: round(shares[by], 1))
    least = thresholds.SHIFTED_SHARE if best > 0 else thresholds.COPIED_SHARE
    beside = max(shares.get(best - 1, 0.0), shares.get(best + 1, 0.0))
    is_an_autoencoder = best <= 0 and targets.is_floating_point()
    return best if shares[best] >= max(least, beside + 0.3) and not is_an_autoencoder else None
