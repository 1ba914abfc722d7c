"""Works out which positions of a batch are padding, and how sure that is."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...schema.vocabulary import Mistake
from .sequences import Layout, content, is_a_mask, layouts_of, tracks_of
from .study import Study, Unclear

_SHORTEST = 8  # positions. Fewer may be features or channels, beside labels that pass for lengths


@dataclass(frozen=True)
class Padding:
    name: str  # of a tensor that is padded
    axis: int  # its positions
    layout: Layout
    lengths: Tensor
    on_the_left: bool = False
    told_by: str = ""  # what shows that the author means it to be left out
    is_given: bool = False  # beyond doubt, by a mask or by lengths, so its values can be changed

    @property
    def real(self) -> Tensor:
        real = torch.arange(self.layout.length) < self.lengths[:, None]
        return real.flip(1) if self.on_the_left else real


def paddings_of(study: Study) -> list[Padding]:
    promised, found = study.promises.get(Mistake.PADDING), []
    for name, tensor in content(study).items():
        options = [*((1 - each.time_first, each) for each in layouts_of(tensor))]
        if tensor.dim() == 3 and tensor.is_floating_point():  # channels first
            options.append((2, Layout(len(tensor), tensor.shape[2])))
        ways = [way for axis, layout in options for way in _ways(study, name, axis, layout, promised)]
        found += sorted(ways, key=lambda way: (not way.is_given, not way.told_by))[:1]
    if isinstance(promised, str) and not found and len(study.tensors[promised].unique()) > 1:
        raise Unclear(f"{promised} is neither a mask nor the lengths of one of the batch's tensors.")
    return found


def _ways(
    study: Study, name: str, axis: int, layout: Layout, promised: str | bool | None
) -> Iterator[Padding]:
    tensor = study.tensors[name]
    values = tensor.movedim(2, 1) if axis == 2 else layout.by_rows(tensor)
    values = values.reshape(layout.rows, layout.length, -1)
    for on_the_left in (False, True):
        ordered = values.flip(1) if on_the_left else values
        for source, lengths in _given_lengths(study, layout, on_the_left):
            pads = ordered[torch.arange(layout.length) >= lengths[:, None]]
            # A prefix, a second sentence or the part that is scored has a mask of the same form.
            is_uniform = len(pads) > 1 and bool((pads == pads[0]).all())
            has_a_full_row = int(lengths.max()) == layout.length and not on_the_left and not layout.time_first
            is_sure = source == promised or (promised is None and is_uniform)
            may_be = study.first.reads_lengths or study.tensors[source].numel() > layout.rows
            if is_sure or (promised is None and may_be and has_a_full_row and layout.length >= _SHORTEST):
                yield Padding(name, axis, layout, lengths, on_the_left, source, is_given=is_sure)
        if promised is None and (found := _by_its_values(study, name, axis, layout, ordered)):
            yield replace(found, on_the_left=on_the_left)


def _given_lengths(study: Study, layout: Layout, on_the_left: bool) -> Iterator[tuple[str, Tensor]]:
    shapes = [(layout.rows, layout.length), (layout.length, layout.rows)][: 1 + layout.time_first]
    for name, tensor in study.tensors.items():
        lengths, shape = None, tuple(size for size in tensor.shape if size != 1)
        if study.is_a_target(tensor):
            continue
        if shape in shapes and is_a_mask(tensor):
            mask = tensor.reshape(shape) if shape == shapes[0] else tensor.reshape(shape).T
            mask = mask.flip(1) if on_the_left else mask
            real = mask == mask[0, 0]
            lengths = real.sum(1) if torch.equal(real, real.cummin(1).values) else None
        elif shape == (layout.rows,) and not tensor.is_floating_point() and tensor.dtype != torch.bool:
            lengths = tensor.flatten().long()
        if lengths is not None and 0 < lengths.min() < layout.length and lengths.max() <= layout.length:
            yield name, lengths


def _by_its_values(study: Study, name: str, axis: int, layout: Layout, values: Tensor) -> Padding | None:
    """Rows that end in a run of one value, which stands nowhere else."""
    pad = values[:, -1].mode(0).values
    is_pad = (values == pad).all(-1)
    for candidate in study.first.pad_ids if not values.is_floating_point() else ():
        if (values[:, -1] == candidate).any():
            is_pad = (values == candidate).all(-1)
    in_the_tail = is_pad.flip(1).cummin(1).values.flip(1)
    lengths = layout.length - in_the_tail.sum(1)
    if (
        lengths.min() < 1
        or len(lengths.unique()) < 2
        or (is_pad & ~in_the_tail).sum() > in_the_tail.sum() / 10
    ):
        return None
    if in_the_tail.sum() < 3:
        return None
    told_by = ""
    if not values.is_floating_point() and int(values[in_the_tail][0, 0]) in study.first.pad_ids:
        told_by = "its padding id"
    for track in tracks_of(study, layout):
        overlap = min(layout.length, track.counted.shape[1])
        is_by_position = overlap >= layout.length - 1 and track.counted.any()
        if is_by_position and not (track.counted[:, :overlap] & in_the_tail[:, :overlap]).any():
            told_by = "the positions that the loss leaves out"
    if (values.is_floating_point() or values.min() < 0) and not (told_by and values.is_floating_point()):
        return None  # a picture's black border, or labels
    is_by_chance = not told_by and in_the_tail.sum(1).max() < 3
    return None if is_by_chance else Padding(name, axis, layout, lengths, told_by=told_by)
