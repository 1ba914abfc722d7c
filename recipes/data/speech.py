"""Utterances, from a manifest, a metadata folder, Common Voice, LJSpeech or a LibriSpeech tree."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from math import gcd, inf
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np

from ...errors import InputError
from .. import extras, options
from ..config import Config
from .corpus import Corpus
from .embedded import tones
from .files import formats
from .files.columns import Column
from .files.contents import FILES, SENTENCES, SPEAKERS
from .files.folders import read_tree
from .files.layouts import Hints, lenient_split
from .files.rows import Media, Row
from .files.splits import tables_in
from .files.tables import read_table, text_file
from .source import Source, in_memory

RATE = 16_000
LONGEST_SECONDS = 40
SAMPLE_LABELS = 1000
AUDIO = Column(
    "audio",
    ("audio_filepath", "file_name", "audio", "audio_path", "wav", "path", "file", "filename", "filepath"),
    FILES,
)
LABELS = {
    "text": Column(
        "text", ("text", "transcription", "transcript", "sentence"), SENTENCES, ("normalized_text",)
    ),
    "speaker": Column("speaker", ("speaker", "speaker_id", "spk_id", "client_id"), SPEAKERS, ("label",)),
}
# Where Common Voice and LJSpeech keep the clips that their tables name.
CLIP_PLACES = ("clips/{}", "wavs/{}.wav", "wavs/{}")
SEGMENT = (Column("offset", ("offset",), required=False), Column("duration", ("duration",), required=False))


@dataclass(frozen=True)
class Utterance:
    key: str
    label: str  # the transcript or the speaker, whichever was asked for
    waveform: Callable[[int], np.ndarray]  # mono, at the rate given
    check: Callable[[], None] = lambda: None  # opens the file without decoding it

    @property
    def shown(self) -> dict[str, str]:
        return {"audio": self.key, "label": self.label} if self.label else {"audio": self.key}


def utterances(config: Config, label: str | None = "text", heard_seconds: float = inf) -> Corpus[Utterance]:
    """`label` is "text", "speaker", or None where the audio alone is needed.

    A clip over `heard_seconds` is refused: the model would be taught words that it does not hear.
    """

    def read(split: list[Path]) -> Source[Utterance]:
        extras.require("audio", "Reading audio files")
        columns = (AUDIO, *([LABELS[label]] if label else []), *SEGMENT)
        if tables := tables_in(split):
            rows = read_table(tables, columns, config, _ljspeech_hints(tables[0], config))
        else:
            rows = _librispeech(split[0], config)
        longest = options.number(config, "data.max_seconds", min(LONGEST_SECONDS, heard_seconds))
        if longest > heard_seconds:
            raise InputError(
                f"data.max_seconds={longest:g} is more than the {heard_seconds:g} that the model hears."
            )
        return rows.map(partial(_utterance, label=label, longest=longest))

    def generated(index: int) -> Utterance:
        name = f"speaker {tones.speaker(index)}" if label == "speaker" else tones.transcript(index)
        return Utterance(str(index), name, partial(tones.waveform, index))

    return Corpus(config, read, lambda: in_memory(tones.DESCRIPTION, range(tones.UTTERANCES)).map(generated))


def check(corpus: Corpus[Utterance]) -> None:
    corpus.check(lambda utterance: utterance.check())


def sample_labels(corpus: Corpus[Utterance]) -> list[str]:
    return [utterance.label for utterance in corpus.sample(SAMPLE_LABELS)]


def spelling_sample(corpus: Corpus[Utterance]) -> list[str]:
    """Every training transcript of a corpus held in memory, since a rare letter may be in any."""
    return [utterance.label for utterance in corpus.sample(corpus.count or SAMPLE_LABELS)]


def _ljspeech_hints(table: Path, config: Config) -> Hints | None:
    """LJSpeech has no header. A row is a clip's name, its text, and that text as it is spoken."""
    if not (table.parent / "wavs").is_dir() or formats.suffix(table) in (*formats.COLUMNAR, *formats.JSON):
        return None
    hints, head = Hints.given_in(config), list(islice(text_file(table, config).lines(), 50))
    for delimiter in hints.delimiters:
        rows = [lenient_split(line.text, delimiter) for line in head]
        rows = [row for row in rows if row[1:] and (table.parent / "wavs" / f"{row[0]:.60}.wav").is_file()]
        if rows:
            return replace(hints, delimiters=delimiter, names=_ljspeech_names(rows))
    return None


def _ljspeech_names(rows: list[list[str]]) -> tuple[str, ...]:
    """Corpora in its manner put a speaker, which is far shorter than a text, second or third."""
    width = mode(map(len, rows))
    if width == 2:
        return "audio", "text"
    second, third = (sum(len(row[index]) for row in rows if len(row) == width) for index in (1, 2))
    if third < second / 2:
        names = ("audio", "text", "speaker")
    else:
        names = ("audio", "speaker" if second < third / 2 else "written", "text")
    return names + ("",) * (width - 3)


def _librispeech(root: Path, config: Config) -> Source[Row]:
    def chapter(folder: Path, names: list[str]) -> list[Row]:
        audio = {Path(name).stem: name for name in names if name.lower().endswith((".flac", ".wav"))}
        rows = []
        for file in [text_file(folder / name, config) for name in names if name.endswith(".trans.txt")]:
            for line in file.lines():
                if words := line.text.split():
                    cells = {"audio": audio.get(words[0], f"{words[0]}.flac"), "text": " ".join(words[1:])}
                    cells["speaker"] = words[0].partition("-")[0]
                    rows.append(Row(cells, file.path, partial(file.place, line)))
        return rows

    return read_tree(root, chapter, "metadata.jsonl, metadata.csv or LibriSpeech *.trans.txt")


def _utterance(row: Row, label: str | None, longest: float) -> Utterance:
    name, offset = row.media("audio").key, row.seconds("offset")

    def check() -> None:
        with _opened(row, longest):
            pass

    key = name if offset is None else f"{name}@{offset}"
    return Utterance(key, row.text(label) if label else "", partial(_decode, row, longest), check)


def _clip(row: Row) -> Media:
    clip = row.media("audio")
    if isinstance(clip.stored, bytes) or clip.stored.is_file():
        return clip
    elsewhere = (row.table.parent / place.format(clip.key) for place in CLIP_PLACES)
    return replace(clip, stored=next(filter(Path.is_file, elsewhere), clip.stored))


@contextmanager
def _opened(row: Row, longest: float) -> Iterator[tuple[Any, int]]:
    """The sound file at the start of the row's segment, and the segment's number of frames."""
    try:
        import soundfile
    except OSError as error:
        raise InputError(f"Reading audio files needs the system's libsndfile: {error}") from None

    clip, offset = _clip(row), row.seconds("offset")
    # Without an offset, a manifest's duration is a rounded note and not a cut.
    duration = None if offset is None else row.seconds("duration")
    try:
        with soundfile.SoundFile(clip.readable()) as audio:
            rate = audio.samplerate
            start = round((offset or 0) * rate)
            if start >= audio.frames:
                raise row.error(f"{clip} holds no samples{f' after {offset:g} s' if offset else ''}.")
            frames = min(audio.frames - start, round(duration * rate) if duration else audio.frames)
            if frames > longest * rate:
                raise row.error(
                    f"{clip} lasts {frames / rate:.1f} s. Cut it, or raise data.max_seconds={longest:g}."
                )
            audio.seek(start)
            yield audio, frames
    except soundfile.SoundFileError as error:
        raise row.error(clip.problem("audio", error)) from None


def _decode(row: Row, longest: float, rate: int) -> np.ndarray:
    with _opened(row, longest) as (audio, frames):
        samples, stored_rate = audio.read(frames, "float32", always_2d=True).mean(axis=1), audio.samplerate
    if not len(samples) or not np.isfinite(samples).all():
        raise row.error(f"{_clip(row)} holds no samples, or some that are not finite.")
    if stored_rate == rate:
        return samples
    from scipy.signal import resample_poly

    common = gcd(rate, stored_rate)
    return resample_poly(samples, rate // common, stored_rate // common).astype(np.float32)
