"""Whether a document sees another that was packed into the same row."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ...diagnosis.leaks.differences import altered, largest, leaves_its_places, moved
from ...diagnosis.leaks.passes import Seen
from ...diagnosis.leaks.sequences import (
    Layout,
    Track,
    content,
    counts_positions,
    is_a_mask,
    shifts_of,
    tracks_of,
)
from ...diagnosis.leaks.study import Changes, Experiment, Leak, Study, Unclear
from ...schema.records import Reach
from ...schema.vocabulary import Mistake
from . import LeakProbe, Verdicts, around, reach_of, share


class Packing(LeakProbe):
    """Only a batch that marks its documents promises to keep them apart."""

    check = Mistake.PACKING

    def examine(self, study: Study) -> Verdicts:
        name, documents = next(_documents(study), ("", None))
        if documents is None:
            return None
        # The last such row: in a flattened tensor, the first one could pass for the first positions.
        layout, row = Layout(*documents.shape), int(documents.any(1).nonzero().max())
        if not (tracks := tracks_of(study, layout)):
            raise Unclear(f"{name} marks documents, but no output has a vector for each of its positions.")
        packed = _Packed(study, tracks[0], row, documents[row], name)
        if (leak := study.leak_in(map(packed.experiment, (0, 1)))) is None:
            return []
        message = (
            "Changing one document changes the predictions of the others in its row by up to "
            f"{share(leak.size)}, though {name} marks where each begins. The model learns from context that "
            "it will never have."
        )
        cure = "Give this op the documents' bounds: a block-diagonal mask, or a state that is reset at each."
        return [self.verdict_on(leak, message, cure, partial(packed.drawn, leak))]


class _Packed:
    def __init__(self, study: Study, track: Track, row: int, documents: Tensor, marks: str) -> None:
        self._study, self._track, self._row, self._documents = study, track, row, documents
        shape = track.layout.rows, track.layout.length
        self._names = [
            name for name, each in content(study).items() if each.shape[:2] == shape and name != marks
        ]

    def _changes(self, places: Tensor) -> Changes:
        where = torch.zeros(self._track.layout.rows, len(places), dtype=torch.bool)
        where[self._row] = places
        return {
            name: altered(self._study.tensors[name], where, self._study.first.pad_ids) for name in self._names
        }

    def _effects(self, then: Seen, now: Seen) -> Tensor:
        track = self._track
        return (moved(track.read(then), track.read(now)) * track.counted)[self._row]

    def experiment(self, document: int) -> Experiment:
        def effect(then: Seen, now: Seen) -> float:
            effects = self._effects(then, now)[: len(own)]
            return largest(effects[~own[: len(effects)]])

        own = self._documents == document
        inner = own.clone()
        if own.sum() > 2:  # its last token may be the one that ends it
            inner[own.nonzero().max()] = False
        spoils = partial(leaves_its_places, changed=own, others=self._track.layout.rows)
        return Experiment(self._changes(inner), effect, spoils)

    def drawn(self, leak: Leak) -> Reach:
        study, documents = self._study, self._documents
        places = around(int((documents == 0).sum()), min(len(documents), self._track.counted.shape[1]))
        changed = (
            study.see(self._changes(torch.arange(len(documents)) == given), leak.policy) for given in places
        )
        effects = (self._effects(study.unchanged(leak.policy), now)[list(places)] for now in changed)
        return reach_of(
            "position", places, effects, lambda output, given: bool(documents[output] != documents[given])
        )


def _documents(study: Study) -> Iterator[tuple[str, Tensor]]:
    """Each position's document, by positions that start again, their numbers, summed lengths, or a mask."""
    promised = study.promises.get(Mistake.PACKING)
    shapes = {each.shape[:2] for each in content(study).values()}
    for name, tensor in study.tensors.items():
        starts = None
        if promised not in (None, name) or (tensor.is_floating_point() and tensor.dim() < 3):
            continue
        if tensor.dim() > 2:
            fits = (len(tensor), tensor.shape[-2]) in shapes and tensor.shape[-2] == tensor.shape[-1]
            if fits and is_a_mask(tensor) and (name == promised or _predicts_its_input(study)):
                starts = _starts_of_blocks(tensor.reshape(len(tensor), -1, *tensor.shape[-2:])[:, 0])
        elif tensor.dim() == 2 and tensor.shape in shapes and counts_positions(tensor) and tensor.max() > 1:
            starts = (tensor == 0) & (tensor.roll(-1, 1) == 1)
            starts &= starts.cumsum(1) > 1  # before the first there may be padding
        elif tensor.dim() == 2 and (
            name == promised or (tensor.shape in shapes and _numbers_documents(study, tensor))
        ):
            starts = tensor != torch.cat([tensor[:, :1], tensor[:, :-1]], 1)
        elif tensor.dim() == 1 and len(tensor) > 2 and tensor[0] == 0 and (1, int(tensor[-1])) in shapes:
            starts = torch.isin(torch.arange(int(tensor[-1])), tensor[1:])[None] & (tensor.diff() > 1).all()
        if starts is not None and starts.any():
            yield name, starts.cumsum(1)


def _predicts_its_input(study: Study) -> bool:
    return any(shift.by > 0 for shift in study.once(shifts_of))


def _starts_of_blocks(mask: Tensor) -> Tensor | None:
    """Where no position sees across. Blocks of one size are local attention, which other layers may cross."""
    allowed = mask == mask.diagonal(0, 1, 2).flatten().mode().values
    allowed |= allowed.mT.clone()
    places = torch.arange(mask.shape[-1])
    earliest = places.where(allowed, len(places)).amin(2).flip(1).cummin(1).values.flip(1)
    is_real = allowed.diagonal(0, 1, 2) & (allowed.sum(2) > 1)
    starts = (earliest == places) & is_real & (is_real.cumsum(1) > 1)
    found = starts.nonzero()[:, 1]
    is_regular = len(found) == 0 or bool(
        (starts == ((places % found.min() == 0) & (places > 0)))[is_real].all()
    )
    return None if is_regular else starts


def _numbers_documents(study: Study, tensor: Tensor) -> bool:
    """Ones that are embedded mark sentences, and so do two that the model does not match with each other."""
    if tensor.dtype == torch.bool or not _predicts_its_input(study):
        return False
    steps, is_padding = tensor.diff(), tensor[:, 1:] <= 0
    rises = (steps == 1).sum(1)
    is_embedded = any(ids.shape == tensor.shape and (ids == tensor).all() for ids in study.first.embedded)
    is_in_order = ((steps == 0) | (steps == 1) | is_padding).all() and (steps < 0).sum(1).max() <= 1
    fewest = 1 if study.first.matches_numbers else 2
    return bool(is_in_order and fewest <= rises.max() <= tensor.shape[1] // 3 and not is_embedded)
