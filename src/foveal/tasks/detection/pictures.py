"""Boxes drawn over their images."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from foveal.data.images.codes import Colour, spread_colours
from foveal.reporting.text import one_line

GREEN, ORANGE, MAGENTA = (0, 200, 110), (255, 150, 0), (255, 0, 200)


class Mark(NamedTuple):
    corners: Sequence[float]
    colour: Colour
    text: str = ""


@cache
def class_colours(count: int) -> list[Colour]:
    return [*islice(spread_colours(), count)]


def draw_boxes(image: Image.Image, marks: Iterable[Mark], side: int | None = None) -> Image.Image:
    """On a copy, which is first resized to this longer side. The first mark lies on top."""
    scale = side / max(image.size) if side else 1
    picture = image.convert("RGB").resize([max(1, round(scale * each)) for each in image.size])
    pen, line = ImageDraw.Draw(picture), max(2, min(4, max(picture.size) // 400))
    font = ImageFont.load_default(5 * line + 1)
    for corners, colour, text in reversed([*marks]):
        left, top, right, bottom = (scale * float(value) for value in corners)
        pen.rectangle((left, top, right, bottom), outline=colour, width=line)
        if text := one_line(text):
            width, height = pen.textlength(text, font) + 2 * line, 7 * line
            x, y = max(0, min(left, picture.width - width)), max(0, top - height)
            pen.rectangle((x, y, x + width, y + height), fill=colour)
            is_light = 3 * colour[0] + 6 * colour[1] + colour[2] > 1400
            pen.text((x + line, y), text, "black" if is_light else "white", font)
    return picture
