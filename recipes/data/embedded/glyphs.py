"""The glyphs of Pillow's own font, captioned with their Unicode names."""

import string
import unicodedata
from functools import cache
from random import Random

from PIL import Image, ImageDraw, ImageFont

DESCRIPTION = "font glyphs with their Unicode names, in generated sizes and colours"
CHARACTERS = string.ascii_letters + string.digits + string.punctuation
DRAWINGS = 24 * len(CHARACTERS)
SIDE = 32


def caption(index: int) -> str:
    return unicodedata.name(CHARACTERS[index % len(CHARACTERS)]).lower()


def drawing(index: int) -> Image.Image:
    random = Random(index)
    image = Image.new("RGB", (SIDE, SIDE), "white")
    ImageDraw.Draw(image).text(
        (SIDE // 2 + random.randint(-1, 1), SIDE // 2 + random.randint(-1, 1)),
        CHARACTERS[index % len(CHARACTERS)],
        fill=(random.randrange(64), random.randrange(64), random.randrange(64)),
        font=_font(random.randint(27, 30)),
        anchor="mm",
        stroke_width=1,
    )
    return image


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)
