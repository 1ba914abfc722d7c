"""A recipe's batches as one endless stream, and a batch as the parts that ranks and micro-batches take."""

import random
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any

from ...errors import InputError
from ...recipes import catalog
from ...recipes.data.batching import Epochs
from ...recipes.loader import Recipe
from ..runtime import randomness
from ..runtime.batch_rows import RowReader
from ..runtime.subject import Part
from ..schema.spec import DEFAULT_STEPS, Spec
from ..schema.thresholds import comparison_window
from .turns import Turn

_DATA_SEED_OFFSET = 1_000_003
_END = object()


@cache
def reader_of(recipe: Recipe) -> RowReader:
    """The one reader of a recipe's training batches."""
    return RowReader()


def take_rows(batch: Any, chosen: list[int]) -> Any:
    return RowReader().take(batch, [chosen])[0]


def split(batch: Any, parts: int, reader: RowReader | None = None) -> list[Any]:
    """Equal parts. Rows left over, as in an epoch's last batch, are dropped."""
    if parts == 1:
        return [batch]
    reader = reader or RowReader()
    size = reader.rows(batch) // parts
    return reader.take(batch, [slice(part * size, (part + 1) * size) for part in range(parts)])


def parts_of(recipe: Recipe, spec: Spec, batch: Any, ranks: int) -> list[Part]:
    """Each rank's micro-batches in turn, with how much of the whole batch's loss each is."""
    parts = _micro_batches(recipe, spec, batch, ranks)
    if recipe.script and any(recipe.script.turns):  # a script's step is one turn
        return [Part(Turn(recipe.script.turn(batch), part.batch), part.share) for part in parts]
    if recipe.losses == 1:
        return parts
    count = len(parts) // ranks
    return [
        Part(Turn(optimizer, part.batch), part.share)
        for rank in range(ranks)
        for optimizer in range(recipe.losses)
        for part in parts[rank * count :][:count]
    ]


def _micro_batches(recipe: Recipe, spec: Spec, batch: Any, ranks: int) -> list[Part]:
    if (own := recipe.parts(batch, ranks * spec.train.accumulate)) is not None:
        return [Part(part, 1 / len(own)) for part in own]
    parts = split(batch, ranks * spec.train.accumulate, reader_of(recipe))
    weights = [recipe.weight(part) or 0.0 for part in parts] if len(parts) > 1 else [1.0]
    total = sum(weights)
    shares = [weight / total if total else 1 / len(parts) for weight in weights]
    return list(map(Part, parts, shares))


def _parts_by_rows(spec: Spec) -> int:
    """How many parts a batch's rows must fill. A script's recipe splits its batches itself."""
    return 1 if catalog.is_script(spec.recipe) else spec.world_size * spec.train.accumulate


def require_divisible(batch: Any, spec: Spec) -> None:
    parts = _parts_by_rows(spec)
    if parts == 1:
        return
    rows = _separable_rows(RowReader(), batch, spec)
    if not rows:
        raise InputError(
            f"{_among(spec)}: no rows were found in a batch of type {type(batch).__name__}. "
            "Make it a dict, tuple or dataclass of tensors, or of lists with one item a row."
        )
    if rows % parts:
        raise InputError(
            f"{spec.recipe}: a batch of {rows} rows does not divide among "
            f"world_size={spec.world_size} ranks and train.accumulate={spec.train.accumulate} micro-batches. "
            f"Use a multiple of {parts}."
        )


def _separable_rows(reader: RowReader, batch: Any, spec: Spec) -> int:
    try:
        return reader.sure_rows(batch)
    except InputError as error:
        raise InputError(f"{_among(spec)}: {error}") from None


def _among(spec: Spec) -> str:
    parts = f"world_size={spec.world_size} and train.accumulate={spec.train.accumulate}"
    return f"{spec.recipe}: a batch cannot be split for {parts}"


class BatchStream:
    """Cycles the recipe's batches. They draw from random streams of their own, apart from the model's."""

    def __init__(self, recipe: Recipe, spec: Spec) -> None:
        self._recipe, self._spec = recipe, spec
        with randomness.preserved():
            randomness.seed_host(spec.seed + _DATA_SEED_OFFSET)
            self._random = randomness.capture()
        self._source = self._reordered() if spec.replica else self._skipped()
        self._ahead: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        batch = self._ahead.pop() if self._ahead else self._draw()
        if batch is _END:
            raise StopIteration
        return batch

    def exhausted(self) -> bool:
        """Whether `train.epochs` has just run out."""
        if self._spec.train.epochs is not None and not self._ahead:
            self._ahead.append(self._draw())
        return bool(self._ahead) and self._ahead[0] is _END

    def _draw(self) -> Any:
        with randomness.preserved(), self._recipe.explaining():
            randomness.restore(self._random)
            batch = next(self._source, _END)
            self._random = randomness.capture()
        return batch

    def _cycled(self) -> Iterator[Any]:
        parts = _parts_by_rows(self._spec)
        epoch = 0
        source = None
        while epoch != self._spec.train.epochs:
            count = 0
            if not isinstance(source, Epochs):  # a new one would repeat the first epoch's order and masks
                source = self._recipe.batches()
            for count, batch in enumerate(source, 1):
                if epoch == 0 and count == 1:
                    require_divisible(batch, self._spec)
                if parts == 1 or _separable_rows(reader_of(self._recipe), batch, self._spec) >= parts:
                    yield batch
            if not count:
                again = " when called again. Return a new iterator on each call" if epoch else ""
                raise InputError(f"{self._recipe.name}: batches() gave nothing{again}.")
            epoch += 1

    def _skipped(self) -> Iterator[Any]:
        skip = self._spec.data.get("skip") or 0
        seen = 0
        if type(skip) is not int or skip < 0:
            raise InputError(f"data.skip must be a whole number of batches, not {skip!r}.")
        for seen, batch in enumerate(self._cycled(), 1):
            if seen > skip:
                yield batch
        if seen <= skip:
            raise InputError(f"data.skip={skip} leaves nothing: train.epochs holds {seen} batches.")

    def _reordered(self) -> Iterator[Any]:
        """Shuffles only within comparison windows, so that each still holds the twin's batches."""
        steps = self._spec.train.step_limit or DEFAULT_STEPS
        window, order, source = comparison_window(steps), random.Random(self._spec.replica), self._skipped()
        size = steps % window or window  # the windows count back from the last step
        while group := list(islice(source, size)):
            order.shuffle(group)
            yield from group
            size = window
