"""Captioned images, from a table, from text files beside them, or from a folder for each class."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from ...errors import InputError
from .. import options
from ..config import Config
from .corpus import Corpus
from .embedded import glyphs
from .files.columns import Column
from .files.contents import FILES, SENTENCES
from .files.folders import read_tree
from .files.rows import Media, Row
from .files.splits import tables_in
from .files.tables import read_table, text_file
from .labels import LABEL, label_in
from .source import Source, in_memory

IMAGE = Column(
    "image",
    ("file_name", "image", "image_path", "filepath", "file_path", "path", "file", "filename", "img"),
    FILES,
)
CAPTION = Column("text", ("text", "caption", "captions"), SENTENCES, ("title", "description", "label"))
CAPTION_SUFFIXES = (".txt", ".caption")
BOXES = re.compile(r"([\d.e-]+\s+){4,}[\d.e-]+")  # object detectors keep these beside their images too
FILES_SAMPLED = 200
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")


@dataclass(frozen=True)
class Picture:
    key: str
    caption: str  # or its class, whichever was asked for
    image: Callable[[], Image.Image]  # in RGB
    check: Callable[[], object] = lambda: None  # opens the file without decoding it

    @property
    def shown(self) -> dict[str, str]:
        return {"image": self.key, "text": self.caption}

    def square(self, side: int) -> np.ndarray:
        """The central square, as side x side x 3 bytes."""
        return np.asarray(ImageOps.fit(self.image(), (side, side), Image.Resampling.BICUBIC))


class _Entry(NamedTuple):
    folder: Path
    image: str
    caption_file: str | None


def pictures(config: Config, classes: bool = False) -> Corpus[Picture]:
    """With `classes`, each image's class stands in for its caption."""

    def listed(row: Row) -> Picture:
        return _stored(row.media("image"), label_in(row) if classes else row.text("text"), row.error)

    def read(split: list[Path]) -> Source[Picture]:
        if tables := tables_in(split):
            return read_table(tables, (IMAGE, LABEL if classes else CAPTION), config).map(listed)
        return _tree(split[0], config, classes)

    def drawn(index: int) -> Picture:
        return Picture(str(index), glyphs.caption(index), partial(glyphs.drawing, index))

    return Corpus(config, read, lambda: in_memory(glyphs.DESCRIPTION, range(glyphs.DRAWINGS)).map(drawn))


def _tree(root: Path, config: Config, classes: bool) -> Source[Picture]:
    wanted = "folders" if classes else options.choice(config, "data.captions", ("auto", "folders"), "auto")

    def images_in(folder: Path, names: list[str]) -> list[_Entry]:
        texts = [name for name in names if wanted == "auto" and name.lower().endswith(CAPTION_SUFFIXES)]
        captions = {name.rpartition(".")[0]: name for name in texts}
        entries = [
            _Entry(folder, name, captions.get(name.rpartition(".")[0]) or captions.get(name))
            for name in names
            if name.lower().endswith(SUFFIXES)
        ]
        return entries if folder != root or any(entry.caption_file for entry in entries) else []

    entries = read_tree(root, images_in, "metadata.jsonl, metadata.csv, captioned images or class folders")
    sample = list(islice(entries.shuffled(Random(0)), entries.count or FILES_SAMPLED))
    has_captions = any(entry.caption_file for entry in sample)

    def picture(entry: _Entry) -> Picture:
        path = entry.folder / entry.image
        caption = _caption_beside(entry, config) if has_captions else entry.folder.name.replace("_", " ")
        return _stored(Media(path.relative_to(root).as_posix(), path), caption, InputError)

    origin = "the text files beside the images" if has_captions else "the folders' names"
    found = replace(entries.map(picture), origin=f"{'classes' if classes else 'captions'} from {origin}")
    if classes and entries.count is None and all(entry.folder.parent == root for entry in sample):
        # A large tree is read a few folders at a time, so a sample would miss most of its classes.
        folders = [path for path in root.iterdir() if path.is_dir() and not path.name.startswith(".")]
        return replace(found, classes=tuple(sorted(folder.name.replace("_", " ") for folder in folders)))
    return found


def _caption_beside(entry: _Entry, config: Config) -> str:
    way_out = "To take the folders' names for captions, set data.captions=folders."
    if not entry.caption_file:
        raise InputError(
            f"{entry.folder / entry.image} has no .txt file beside it, as other images do. {way_out}"
        )
    file = text_file(entry.folder / entry.caption_file, config)
    with file.open() as stream:
        caption = unicodedata.normalize("NFC", " ".join(stream.read().split()))
    if not caption or BOXES.fullmatch(caption):
        raise InputError(f"{file.path} holds {'numbers and ' if caption else ''}no caption. {way_out}")
    return caption


def _stored(media: Media, caption: str, error_for: Callable[[str], InputError]) -> Picture:
    def opened(convert: Callable[[Image.Image], Image.Image]) -> Image.Image:
        try:
            with Image.open(media.readable()) as image:
                return convert(image)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise error_for(media.problem("an image", error)) from None

    return Picture(media.key, caption, partial(opened, _as_rgb), partial(opened, lambda image: image))


def _as_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # Pillow clips deep greys at 255 where it should scale them.
        values = np.asarray(image, dtype=np.float32)
        white = (
            65535 if image.mode.startswith("I;16") or values.max() > 255 else 255 if values.max() > 1 else 1
        )
        image = Image.fromarray((values.clip(0, white) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
