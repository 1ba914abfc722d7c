"""Sentence pairs, from a table or from two parallel text files."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, zip_longest
from pathlib import Path

from ...errors import InputError
from .. import options
from ..config import Config
from .corpus import Corpus
from .embedded import emoji_names
from .files.columns import Column
from .files.contents import SENTENCES
from .files.lines import SMALL_ROWS, TextFile
from .files.rows import Row
from .files.splits import existing, files_in
from .files.tables import read_table, text_file
from .shuffling import mixed
from .source import Source, in_memory

LANGUAGES = re.compile(
    r"(translation\.)?(af|am|ar|az|be|bg|bn|bs|ca|cs|cy|da|de|el|en|eo|es|et|eu|fa|fi|fr|ga|gl|gu|ha|he|hi"
    r"|hr|hu|hy|is|it|ja|ka|kk|km|kn|ko|lt|lv|mk|ml|mn|mr|ms|mt|nb|ne|nl|no|pa|pl|ps|pt|ro|ru|si|sk|sl|sq"
    r"|sr|sv|sw|ta|te|th|tl|tr|uk|ur|uz|vi|yo|zh|zu|eng|deu|fra|spa|ita|por|ron|rus|zho|jpn|kor|ara|hin"
    r"|english|german|french|spanish|italian|portuguese|romanian|russian|chinese|japanese|korean|arabic"
    r"|hindi|dutch|polish|czech|turkish|ukrainian|swedish|finnish|greek|vietnamese)(_[a-z]{2,4})?"
)
ENGLISH = re.compile(r"(translation\.)?(en|eng|english)(_.*)?")


def _languages(names: list[str]) -> list[str]:
    """English and then the rest by name, so that the order of a file's columns never flips the direction."""
    likely = [name for name in names if LANGUAGES.fullmatch(name)]
    if len(likely) < 2:
        likely += [name for name in names if name.startswith("translation.") and name not in likely]
    return sorted(likely, key=lambda name: (not ENGLISH.fullmatch(name), not LANGUAGES.fullmatch(name), name))


SOURCE = Column(
    "source",
    ("source", "src", "source_text", "src_text", "input"),
    SENTENCES,
    candidates=_languages,
    is_input=True,
)
TARGET = Column(
    "target",
    ("target", "tgt", "trg", "target_text", "tgt_text", "output", "translation"),
    SENTENCES,
    candidates=_languages,
    alternative="For two parallel files, set data.target_path.",
)
TAGS = Column("tags", ("tags", "source_tags", "src_tags"))
PARALLEL_KEYS = {"data.path": "data.target_path", "data.validation": "data.validation_target_path"}


@dataclass(frozen=True)
class Pair:
    source: str
    target: str
    tags: tuple[str, ...] = ()  # one for each word of the source

    @property
    def key(self) -> str:
        return self.source

    @property
    def shown(self) -> dict[str, str]:
        return {"source": self.source, "target": self.target}


def pairs(config: Config, tagged: bool = False) -> Corpus[Pair]:
    targets_of = _parallel_files(config)
    if targets_of and tagged:
        raise InputError("model.source_tags needs a table with a tags column, not two parallel files.")

    def read(split: list[Path]) -> Source[Pair]:
        if (path := split[0]) in targets_of:
            return _parallel(text_file(path, config), text_file(targets_of[path], config))
        columns = (SOURCE, TARGET, TAGS) if tagged else (SOURCE, TARGET)
        return read_table(files_in(split), columns, config).map(_pair)

    def embedded() -> Source[Pair]:
        return in_memory(emoji_names.DESCRIPTION, emoji_names.english_and_spanish()).map(
            lambda names: Pair(*names, tags=emoji_names.word_shapes(names[0]) if tagged else ())
        )

    return Corpus(config, read, embedded)


def _parallel_files(config: Config) -> dict[Path, Path]:
    """Each file of source sentences that has a file of targets."""
    targets_of = {}
    for source_key, target_key in PARALLEL_KEYS.items():
        if targets := options.text(config, target_key):
            sources = options.text(config, source_key)
            if not sources or existing(sources).is_dir():
                raise InputError(f"{target_key} needs the file of source sentences in {source_key}.")
            targets_of[existing(sources)] = existing(targets)
    return targets_of


def _pair(row: Row) -> Pair:
    source = row.text("source")
    tags = tuple(row.text("tags").split()) if "tags" in row.cells else ()
    if tags and len(tags) != len(source.split()):
        raise row.error(f"{len(tags)} tags for {len(source.split())} source words. Give one for each word.")
    return Pair(source, row.text("target"), tags)


@lru_cache(maxsize=2)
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
