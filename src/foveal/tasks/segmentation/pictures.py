"""Masks of classes as pictures."""

import numpy as np
from PIL import Image

from foveal.data.images.decode import Pixels
from foveal.tasks.segmentation.data.legend import IGNORE, Legend

_ROWS_AT_ONCE = 512


def palette_image(mask: Pixels, legend: Legend) -> Image.Image:
    """Its values are the class numbers, and a viewer shows each in its class's colour."""
    image = Image.fromarray(mask)
    image.putpalette([value for colour in legend.colours for value in colour])
    return image


def overlay(image: Pixels, mask: Pixels, legend: Legend) -> Pixels:
    """Tints and outlines each class in its colour. Ignored pixels are left as they are."""
    colours = np.zeros((IGNORE + 1, 3), np.uint8)
    colours[: len(legend.colours)] = legend.colours
    picture = np.array(image)
    for top in range(0, len(mask), _ROWS_AT_ONCE):
        rows = slice(top, top + _ROWS_AT_ONCE)
        part = mask[rows]
        below = mask[np.minimum(np.arange(top, top + len(part)) + 1, len(mask) - 1)]
        is_edge = (part != below) | (np.diff(part, append=part[:, -1:]) != 0)
        shares = (np.where(is_edge, 256, 104) * (part != IGNORE)).astype(np.uint16)[..., None]
        picture[rows] = (picture[rows] * (256 - shares) + colours[part] * shares) >> 8
    return picture
