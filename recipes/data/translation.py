"""Sentence pairs, from a table or from two parallel text files."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

from .. import options
from ..config import Config
from ..errors import InputError
from .corpus import Corpus, Source, existing, in_memory
from .embedded import emoji_names
from .files.columns import Column
from .files.lines import SMALL_ROWS, TextFile
from .files.tables import Row, read_table, text_file
from .shuffling import mixed

LANGUAGES = re.compile(
    r"translation\..+|(af|am|ar|az|be|bg|bn|bs|ca|cs|cy|da|de|el|en|eo|es|et|eu|fa|fi|fr|ga|gl|gu|ha|he|hi"
    r"|hr|hu|hy|is|it|ja|ka|kk|km|kn|ko|lt|lv|mk|ml|mn|mr|ms|mt|nb|ne|nl|no|pa|pl|ps|pt|ro|ru|si|sk|sl|sq"
    r"|sr|sv|sw|ta|te|th|tl|tr|uk|ur|uz|vi|yo|zh|zu|eng|deu|fra|spa|ita|por|ron|rus|zho|jpn|kor|ara|hin"
    r"|english|german|french|spanish|italian|portuguese|romanian|russian|chinese|japanese|korean|arabic"
    r"|hindi|dutch|polish|czech|turkish|ukrainian|swedish|finnish|greek|vietnamese)(_[a-z]{2,4})?"
)
ENGLISH = re.compile(r"(translation\.)?(en|eng|english)(_.*)?")


def _languages(names: list[str]) -> list[str]:
    """English and then the rest by name, so that the order of a file's columns never flips the direction."""
    return sorted(filter(LANGUAGES.fullmatch, names), key=lambda name: (not ENGLISH.fullmatch(name), name))


SOURCE = Column("source", ("source", "src", "source_text", "src_text", "input"), candidates=_languages)
TARGET = Column(
    "target",
    ("target", "tgt", "trg", "target_text", "tgt_text", "output", "translation"),
    candidates=_languages,
)
TAGS = Column("tags", ("tags", "source_tags", "src_tags"))


@dataclass(frozen=True)
class Pair:
    source: str
    target: str
    tags: tuple[str, ...] = ()  # one for each word of the source

    @property
    def key(self) -> str:
        return self.source


def pairs(config: Config, tagged: bool = False) -> Corpus[Pair]:
    def read(path: Path) -> Source[Pair]:
        is_training = path == Path(options.text(config, "data.path") or "").expanduser()
        targets = options.text(config, "data.target_path" if is_training else "data.validation_target_path")
        if targets and tagged:
            raise InputError("model.source_tags needs a table with a tags column, not two parallel files.")
        if targets:
            return _parallel(text_file(path, config), text_file(existing(targets), config))
        return read_table(path, (SOURCE, TARGET, TAGS) if tagged else (SOURCE, TARGET), config).map(_pair)

    def embedded() -> Source[Pair]:
        return in_memory(emoji_names.DESCRIPTION, emoji_names.english_and_spanish()).map(
            lambda names: Pair(*names, tags=emoji_names.word_shapes(names[0]) if tagged else ())
        )

    return Corpus(config, read, embedded)


def _pair(row: Row) -> Pair:
    source = row.text("source")
    tags = tuple(row.text("tags").split()) if "tags" in row.cells else ()
    if tags and len(tags) != len(source.split()):
        raise row.error(f"{len(tags)} tags for {len(source.split())} source words. Give one for each word.")
    return Pair(source, row.text("target"), tags)


def _parallel(sources: TextFile, targets: TextFile) -> Source[Pair]:
    """Only line numbers tie the two files together, so they are read from the start."""

    def in_order() -> Iterator[Pair]:
        for number, lines in enumerate(zip_longest(sources.lines(), targets.lines()), 1):
            source, target = (
                unicodedata.normalize("NFC", line.text.strip()) if line else "" for line in lines
            )
            if source and target:
                yield Pair(source, target)
            elif source or target:
                lacking, other = (targets, sources) if source else (sources, targets)
                problem = "is empty" if all(lines) else "is past the end of the file"
                raise InputError(
                    f"{lacking.path}:{number}: this line {problem}, but {other.path} has text there."
                )

    name = f"{sources.path.name} and {targets.path.name}"
    first = list(islice(in_order(), SMALL_ROWS + 1))
    if not first:
        raise InputError(f"{sources.path} is empty.")
    if len(first) <= SMALL_ROWS:
        return in_memory(name, first)
    return Source(name, lambda random: mixed(in_order(), SMALL_ROWS, random))
