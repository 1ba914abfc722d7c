"""Sentences with a class, for a classifier, and sentences that belong together, for an embedding model."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..config import Config
from . import translation
from .corpus import Corpus
from .embedded import emoji_names
from .files.columns import Column
from .files.contents import SENTENCES
from .files.rows import Row
from .files.splits import files_in
from .files.tables import read_table
from .labels import LABEL, label_in
from .source import Source, in_memory

TEXT = Column(
    "text",
    (
        "text",
        "text1",
        "sentence1",
        "premise",
        "question1",
        "question",
        "query",
        "sentence",
        "review",
        "content",
    ),
    SENTENCES,
    is_input=True,
)
SECOND_TEXT = Column(
    "text_pair",
    ("text_pair", "text2", "sentence2", "hypothesis", "question2", "passage", "answer", "sentence"),
    SENTENCES,
    required=False,
)
ANCHOR = replace(
    translation.SOURCE,
    role="anchor",
    usual_names=("anchor", "query", "question", "sentence1", "text1", *translation.SOURCE.usual_names),
)
POSITIVE = Column(
    "positive",
    (
        "positive",
        "pos",
        "passage",
        "answer",
        "document",
        "sentence2",
        "text2",
        *translation.TARGET.usual_names,
    ),
    SENTENCES,
    candidates=translation.TARGET.candidates,
)
NEGATIVE = Column("negative", ("negative", "neg", "hard_negative", "negative_1"), SENTENCES, required=False)
SCORE = Column("score", ("score", "label", "similarity", "is_duplicate"), required=False)


@dataclass(frozen=True)
class Labelled:
    text: str
    label: str
    second_text: str | None = None

    @property
    def key(self) -> str:
        return self.text

    @property
    def shown(self) -> dict[str, str]:
        second = {"text_pair": self.second_text} if self.second_text else {}
        return {"text": self.text, **second, "label": self.label}


@dataclass(frozen=True)
class Match:
    texts: tuple[str, ...]  # the anchor, its positive, and perhaps a negative

    @property
    def key(self) -> str:
        return self.texts[0]

    @property
    def shown(self) -> dict[str, str]:
        return dict(zip(("anchor", "positive", "negative"), self.texts, strict=False))


def labelled(config: Config) -> Corpus[Labelled]:
    def read(split: list[Path]) -> Source[Labelled]:
        rows = read_table(files_in(split), (TEXT, LABEL, SECOND_TEXT), config)
        is_pair = "text_pair" in rows.headings
        return rows.map(
            lambda row: Labelled(row.text("text"), label_in(row), row.text("text_pair") if is_pair else None)
        )

    def embedded() -> Source[Labelled]:
        examples = [
            Labelled(name, language)
            for names in emoji_names.english_and_spanish()
            for name, language in zip(names, ("English", "Spanish"), strict=True)
        ]
        return in_memory("emoji names, labelled with their language", examples)

    return Corpus(config, read, embedded)


def matches(config: Config) -> Corpus[Match]:
    def read(split: list[Path]) -> Source[Match]:
        rows = read_table(files_in(split), (ANCHOR, POSITIVE, NEGATIVE, SCORE), config)
        roles = [role for role in ("anchor", "positive", "negative") if role in rows.headings]

        def match(row: Row) -> Match:
            if "score" in rows.headings:
                raise row.error(
                    f'column "{rows.headings["score"]}" says that not every pair matches, but the loss takes '
                    "each for a match. Keep those that do, and set data.score_column=none."
                )
            return Match(tuple(_first_text(row, role) for role in roles))

        return rows.map(match)

    return Corpus(
        config, read, lambda: in_memory(emoji_names.DESCRIPTION, emoji_names.english_and_spanish()).map(Match)
    )


def _first_text(row: Row, role: str) -> str:
    """Retrieval data often lists several passages for a query."""
    row.require(role)
    cell = row.cells[role]
    return replace(row, cells={role: cell[0] if isinstance(cell, list) else cell}).text(role)
