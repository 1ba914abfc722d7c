"""A source: examples that can be gone through in any seeded order, and where they came from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Source(Generic[T]):
    name: str
    shuffled: Callable[[Random], Iterator[T]]
    count: int | None = None  # None where only a pass over all the data could tell
    headings: Mapping[str, str] = field(default_factory=dict)  # the column that each role is read from
    in_order: Callable[[], Iterator[T]] | None = None  # only where the examples are held in memory
    origin: str = ""  # what else to say of the reading, such as where labels come from
    classes: tuple[str, ...] = ()  # those that the data set declares, in its own order
    # Of a table, whose rows may say which split they are in. Other sources serve either use whole.
    for_training: "Callable[[], Source[T]] | None" = None
    for_validation: "Callable[[], Source[T]] | None" = None

    def map(self, convert: Callable[[T], U]) -> "Source[U]":
        def shuffled(random: Random) -> Iterator[U]:
            return map(convert, self.shuffled(random))

        def mapped(side: Callable[[], Source[T]] | None) -> Callable[[], Source[U]] | None:
            return (lambda: side().map(convert)) if side else None

        sides = mapped(self.for_training), mapped(self.for_validation)
        return Source(self.name, shuffled, self.count, self.headings, None, self.origin, self.classes, *sides)


def in_memory(name: str, items: Sequence[T], headings: Mapping[str, str] | None = None) -> Source[T]:
    def shuffled(random: Random) -> Iterator[T]:
        return iter(random.sample(items, len(items)))

    return Source(name, shuffled, len(items), headings or {}, lambda: iter(items))
