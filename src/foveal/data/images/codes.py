"""A code is what a mask's pixel holds, as one integer: a plain value, or a colour.

A grey colour has the code of its level, so grey masks read alike in every image mode.
"""

import colorsys
import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Colour: TypeAlias = tuple[int, int, int]
Codes: TypeAlias = NDArray[np.int64]

COLOURED = 1 << 24
"""Plain values lie below this, and the codes of colours from it on."""
_CODES_AT_ONCE = 4096
_GOLDEN = (5**0.5 - 1) / 2


def codes_of(colours: NDArray[Any]) -> Codes:
    """The codes of an array whose last axis is red, green and blue."""
    red, green, blue = np.moveaxis(colours.astype(np.int64), -1, 0)
    packed: Codes = COLOURED | red << 16 | green << 8 | blue
    return np.where((red == green) & (red == blue), packed & 255, packed)


def code_of(colour: Colour) -> int:
    return int(codes_of(np.array(colour)))


def colours_of(codes: Codes) -> NDArray[np.int64]:
    channels = codes[..., None] >> np.array([16, 8, 0]) & 255
    return np.where(codes[..., None] >= COLOURED, channels, codes[..., None])


def colour_of(code: int) -> Colour:
    red, green, blue = colours_of(np.array(code)).tolist()
    return red, green, blue


def parse_code(text: str) -> int | None:
    """Reads "7" and "#9B9B9B". Any other text gives None."""
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text := text.strip()):
        red, green, blue = bytes.fromhex(text[1:])
        return code_of((red, green, blue))
    return int(text) if re.fullmatch(r"-?[0-9]{1,7}", text) else None


def spell_code(code: int, in_colour: bool = False) -> str:
    """Among colours, a grey is spelt as a colour too."""
    if code >= COLOURED or (in_colour and 0 <= code <= 255):
        return f"#{bytes(colour_of(code)).hex().upper()}"
    return str(code)


def nearest(codes: Codes, among: Sequence[int]) -> NDArray[np.int64]:
    """For each code, the position in `among` of the closest colour."""
    anchors, found = colours_of(np.array(among, np.int64)), np.empty(len(codes), np.int64)
    for start in range(0, len(codes), _CODES_AT_ONCE):
        part = slice(start, start + _CODES_AT_ONCE)
        found[part] = np.square(colours_of(codes[part])[:, None] - anchors).sum(2).argmin(1)
    return found


def spread_colours() -> Iterator[Colour]:
    """Steps of the golden ratio keep each hue far from all before it."""
    for step in count():
        saturation, value = (0.8, 0.55, 0.95)[step // 8 % 3], (0.95, 0.65)[step // 4 % 2]
        red, green, blue = colorsys.hsv_to_rgb((0.6 + step * _GOLDEN) % 1, saturation, value)
        yield round(255 * red), round(255 * green), round(255 * blue)
