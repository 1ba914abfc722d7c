"""A corpus: examples in a seeded order, split into those to train on and those held out."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from random import Random
from typing import Generic, Protocol, TypeVar

from ...errors import InputError
from .. import options
from ..config import Config
from .files.splits import TRAINING, VALIDATION, existing, split_in
from .source import Source

SMALLEST_TO_SPLIT = 20
EXAMPLES_INSPECTED = 2000
SHOWN_CHARACTERS = 70


class Example(Protocol):
    @property
    def key(self) -> str:
        """Decides the example's side of the split, so that its repeats land on the same side."""

    @property
    def shown(self) -> Mapping[str, str]:
        """What the user is shown of it, by role."""


T = TypeVar("T")
E = TypeVar("E", bound=Example)


class Corpus(Generic[E]):
    def __init__(
        self, config: Config, read: Callable[[list[Path]], Source[E]], embedded: Callable[[], Source[E]]
    ) -> None:
        path, validation = options.text(config, "data.path"), options.text(config, "data.validation")
        source = read(split_in(existing(path), TRAINING)) if path else embedded()
        self._source = source.for_training() if source.for_training else source
        other = read(_validation_split(existing(validation), path)) if validation else None
        self._validation = other.for_validation() if other and other.for_validation else other
        self._validation_rows = options.count(config, "data.validation_rows", 1000)
        self._held_out_share = 0.0 if validation else options.share(config, "data.held_out", 0.1)
        if self._source.count is not None and self._source.count < SMALLEST_TO_SPLIT:
            self._held_out_share = 0.0
        self.is_embedded = not path
        self.name, self.count = self._source.name, self._source.count
        self.headings, self.classes = self._source.headings, self._source.classes

    def training(self, random: Random) -> Iterator[E]:
        examples = (example for example in self._source.shuffled(random) if not self._is_held_out(example))
        return _at_least_one(examples, f"{self.name}: no example is left to train on. Lower data.held_out.")

    def held_out(self) -> Iterator[E]:
        if self._validation:
            examples = self._validation.shuffled(Random(0))
        elif self._held_out_share:
            examples = filter(self._is_held_out, self._source.shuffled(Random(0)))
        else:
            examples = iter(())
        complaint = f"{self.name}: no example is held out. Name a file in data.validation."
        return _at_least_one(islice(examples, self._validation_rows), complaint)

    def sample(self, size: int) -> list[E]:
        """Training examples that no seed changes, to draw a vocabulary from."""
        return list(islice(self.training(Random(0)), size))

    def survey(self, size: int) -> Iterator[E]:
        """Every example of a small corpus and `size` of a large one, held out or not."""
        for source in filter(None, (self._source, self._validation)):
            yield from islice(source.shuffled(Random(0)), source.count or size)

    def check(self, inspect: Callable[[E], object] = lambda example: None) -> None:
        """Reads every row of a small corpus and some of a large one, so that a bad row stops the sweep."""
        for source in filter(None, (self._source, self._validation)):
            examples = islice(source.shuffled(Random(0)), source.count or EXAMPLES_INSPECTED)
            for index, example in enumerate(examples):
                if index < EXAMPLES_INSPECTED:
                    inspect(example)

    def notes(self) -> list[str]:
        """Which columns are read, and one example, so that a misread shows before any trial."""
        origin = "Data (built in)" if self.is_embedded else "Data"
        notes = [f"{origin}: {_described(self._source)}"]
        if self._validation:
            notes.append(f"Validation: {_described(self._validation)}")
        [example] = self.sample(1)
        return [
            *notes,
            "Example: " + ", ".join(f"{role} {quoted(text)}" for role, text in example.shown.items()),
        ]

    def _is_held_out(self, example: E) -> bool:
        digest = hashlib.blake2b(example.key.encode(errors="replace"), digest_size=4).digest()
        return int.from_bytes(digest) < self._held_out_share * 2**32


def quoted(text: str) -> str:
    """The start of a user's text on one line, with control characters spelt out."""
    ending = "..." if len(text) > SHOWN_CHARACTERS else ""
    return json.dumps(text[:SHOWN_CHARACTERS] + ending, ensure_ascii=False)


def _validation_split(path: Path, training: str | None) -> list[Path]:
    split = split_in(path, VALIDATION)
    # With no such split the whole folder is read, and with it the training examples.
    is_whole_folder = path.is_dir() and split == [path]
    if is_whole_folder and training and existing(training).resolve().is_relative_to(path.resolve()):
        raise InputError(
            f"data.validation: {path} holds the training data, and no split called {', '.join(VALIDATION)}. "
            "Name the file to validate on, or leave the key out to hold out a share."
        )
    return split


def _described(source: Source[E]) -> str:
    size = "" if source.count is None else f", {source.count:,} example(s)"
    columns = [f"{role} from column {quoted(heading)}" for role, heading in source.headings.items()]
    read = "; ".join(filter(None, (", ".join(columns), source.origin)))
    return f"{source.name}{size}: {read}" if read else f"{source.name}{size}"


def _at_least_one(items: Iterator[T], complaint: str) -> Iterator[T]:
    first = next(items, None)
    if first is None:
        raise InputError(complaint)
    yield first
    yield from items
