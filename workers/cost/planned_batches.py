"""The batches that a plan traces: one rank's micro-batch, of the longest by each measure."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from ...recipes import catalog
from ...recipes.loader import Recipe
from ..runtime import batch_rows, tensors
from ..schema.spec import DEFAULT_STEPS, Spec
from ..training import batches

_BATCHES_SEEN = 200
_ENOUGH_ELEMENTS = 2**18  # batches that were all of one size for so long are taken to stay so
_FEWEST_SEEN = 8
_FEW_ROWS = 4


@dataclass(frozen=True)
class PlannedBatch:
    batch: Any
    rows: int  # of the global batch, which may have more than `batch`; 0 where none can be told

    def with_rows(self, rows: int) -> Any:
        """Its own rows, repeated if they are too few."""
        own = batch_rows.rows(self.batch)
        return (
            self.batch if rows == own else batches.take_rows(self.batch, [row % own for row in range(rows)])
        )


def planned_batches(recipe: Recipe, spec: Spec, load: Callable[[Spec], Recipe]) -> list[PlannedBatch]:
    """Where all rows are of one length, a few stand for a global batch, which may be huge."""
    rows = spec.train.batch_size
    if rows and rows > _FEW_ROWS and spec.recipe.startswith(catalog.HUB_PREFIX):
        few = replace(spec, world_size=1, train=replace(spec.train, batch_size=_FEW_ROWS, accumulate=1))
        seen = list(_stream(load(few), few))
        if (
            len({tuple(tensors.sizes(batch)) for batch in seen}) == 1
            and batch_rows.rows(seen[0]) == _FEW_ROWS
        ):
            return [PlannedBatch(seen[0], rows)]
    return [PlannedBatch(batch, batch_rows.rows(batch)) for batch in _longest(_stream(recipe, spec))]


def _stream(recipe: Recipe, spec: Spec) -> Iterator[Any]:
    limit = min(spec.train.step_limit or DEFAULT_STEPS, _BATCHES_SEEN)
    sizes, elements = set(), 0
    for count, batch in enumerate(islice(batches.BatchStream(recipe, spec), limit), 1):
        yield batch
        sizes.add(tuple(tensors.sizes(batch)))
        elements += tensors.elements(batch)
        if len(sizes) == 1 and count >= _FEWEST_SEEN and elements > _ENOUGH_ELEMENTS:
            return


def _longest(stream: Iterator[Any]) -> list[Any]:
    """The largest batch by each measure: a long source and a long target do not cost the same."""
    records: dict[int, tuple[tuple[int, int], Any]] = {}
    for batch in stream:
        sizes = tensors.sizes(batch)
        for measure, size in enumerate(sizes):
            if measure not in records or (size, sizes[0]) > records[measure][0]:
                records[measure] = (size, sizes[0]), batch
    return list({tuple(tensors.sizes(batch)): batch for _, batch in records.values()}.values())
