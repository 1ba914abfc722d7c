"""Running text, from a plain file or a table's text column, packed into rows of tokens."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from random import Random

from ...errors import InputError
from ..config import Config
from . import chat
from .corpus import SHOWN_CHARACTERS, Corpus
from .files import formats, tables
from .files.columns import Column
from .files.contents import SENTENCES
from .files.lines import TextFile
from .files.rows import Row
from .files.splits import files_in, name_of
from .shuffling import interleaved, mixed, scattered
from .source import Source, in_memory
from .vocabulary import Vocabulary

PASSAGE_CHARACTERS = 2048
SMALL_PASSAGES = 1024
ROWS_MIXED = 128
TEXT = Column(
    "text", ("text", "content", "sentence", "document", "body", *chat.COLUMN_NAMES), SENTENCES, is_input=True
)


@dataclass(frozen=True)
class Passage:
    text: str
    is_chat: bool = False  # then it has the template's special tokens, and is a row of its own

    @property
    def key(self) -> str:
        return self.text

    @property
    def shown(self) -> dict[str, str]:
        # A conversation's start is often the same system prompt in every row.
        return (
            {"chat": self.text, "which ends": self.text[-SHOWN_CHARACTERS:]}
            if self.is_chat
            else {"text": self.text}
        )


@dataclass(frozen=True)
class TokenRows:
    """Passages end to end, cut into rows of one length, so that nothing is padding."""

    corpus: Corpus[Passage]
    vocabulary: Vocabulary
    length: int

    def training(self, random: Random) -> Iterator[list[int]]:
        return mixed(self._packed(self.corpus.training(random)), ROWS_MIXED, random)

    def held_out(self) -> Iterator[list[int]]:
        return self._packed(self.corpus.held_out())

    def _packed(self, passages: Iterable[Passage]) -> Iterator[list[int]]:
        waiting: list[int] = []
        rows = 0
        for passage in passages:
            waiting += self.vocabulary.encode(passage.text)
            whole = len(waiting) // self.length
            yield from (waiting[row * self.length : (row + 1) * self.length] for row in range(whole))
            del waiting[: whole * self.length]
            rows += whole
        if not rows:
            raise InputError(
                f"{self.corpus.name}: {len(waiting)} tokens do not fill a row of {self.length}. "
                "Give more text, or lower data.length."
            )


@dataclass(frozen=True)
class ChatRows:
    """Each conversation is a row of its own, cut to `length`."""

    corpus: Corpus[Passage]
    vocabulary: Vocabulary
    length: int

    def training(self, random: Random) -> Iterator[list[int]]:
        return map(self._row, self.corpus.training(random))

    def held_out(self) -> Iterator[list[int]]:
        return map(self._row, self.corpus.held_out())

    def _row(self, passage: Passage) -> list[int]:
        return self.vocabulary.encode(passage.text)[: self.length]


def passages(config: Config, template: Callable[[chat.Messages, Row], str] = chat.refuse) -> Corpus[Passage]:
    """`template` writes a row's chat messages as the model's text."""

    def passage(row: Row) -> Passage:
        if messages := chat.messages_in(row):
            return Passage(template(messages, row), is_chat=True)
        return Passage(row.text("text") + "\n")

    def read(split: list[Path]) -> Source[Passage]:
        files = files_in(split)
        if formats.suffix(files[0]) in formats.TABLES:
            return tables.read_table(files, (TEXT,), config).map(passage)
        if len(files) == 1:
            return _plain(tables.text_file(files[0], config))

        def shuffled(random: Random) -> Iterator[Passage]:
            shards = (_plain(tables.text_file(file, config)) for file in random.sample(files, len(files)))
            return interleaved((shard.shuffled(random) for shard in shards), tables.SHARDS_AT_ONCE)

        return Source(name_of(files), shuffled)

    return Corpus(config, read, _python_manual)


def sample_texts(corpus: Corpus[Passage]) -> list[str]:
    return [passage.text for passage in corpus.sample(200)]


@lru_cache(maxsize=1)
def _python_manual() -> Source[Passage]:
    from pydoc_data.topics import topics

    lines = (" ".join(line.split()) for name in sorted(topics) for line in topics[name].splitlines())
    # Several topics repeat a section, which would then lie on both sides of the split.
    return in_memory("Python's reference manual", list(_gathered(dict.fromkeys(lines))))


@lru_cache(maxsize=2)
def _plain(file: TextFile) -> Source[Passage]:
    def in_order() -> Iterator[Passage]:
        with file.open() as stream:
            # A limit on the line, because some corpora are a single one.
            yield from _gathered(iter(lambda: stream.readline(PASSAGE_CHARACTERS), ""))

    first = []
    for passage in in_order():
        first.append(passage)
        if len(first) > SMALL_PASSAGES:
            break
    else:
        if not first:
            raise InputError(f"{file.path} is empty.")
        return in_memory(file.path.name, first)
    if file.encoding.startswith("utf-8") and not formats.codec(file.path):
        return Source(file.path.name, lambda random: _from_anywhere(file, random))
    return Source(file.path.name, lambda random: mixed(in_order(), SMALL_PASSAGES, random))


def _from_anywhere(file: TextFile, random: Random) -> Iterator[Passage]:
    with file.path.open("rb") as stream:

        def boundary(block: int) -> int:
            """The start of the next line, or failing that of the next word or character."""
            offset = stream.seek(min(block * PASSAGE_CHARACTERS, file.size))
            ahead = stream.read(PASSAGE_CHARACTERS // 2) if block else b""
            character = next((index for index, byte in enumerate(ahead) if byte & 0xC0 != 0x80), len(ahead))
            return offset + (ahead.find(b"\n") + 1 or ahead.find(b" ") + 1 or character)

        for block in scattered(-(-file.size // PASSAGE_CHARACTERS), random):
            start, end = boundary(block), boundary(block + 1)
            stream.seek(start)
            try:
                yield from _gathered(stream.read(end - start).decode(file.encoding).splitlines(), 2)
            except UnicodeError:
                raise file.undecodable() from None


def _gathered(lines: Iterable[str], passages_long: int = 1) -> Iterator[Passage]:
    text = ""
    for line in lines:
        if line := line.rstrip():
            text += unicodedata.normalize("NFC", line) + "\n"
        if len(text) >= PASSAGE_CHARACTERS * passages_long:
            yield Passage(text)
            text = ""
    if text:
        yield Passage(text)
