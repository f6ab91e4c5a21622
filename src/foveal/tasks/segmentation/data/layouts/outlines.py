"""What the layouts of named outlines share: the numbering of their classes, and the drawing."""

from collections.abc import Iterable

import numpy as np

from foveal.data.images.masks import CocoMask
from foveal.data.names import folded
from foveal.tasks.segmentation.data.masks import Stored

BACKGROUND = "background"


def class_numbers(names: Iterable[str]) -> dict[str, int]:
    """Numbers the names in their order. What no outline covers is the background, 0."""
    numbers = {BACKGROUND: 0}
    for name in names:
        is_background = folded(name).strip("_") == BACKGROUND
        numbers.setdefault(name, 0 if is_background else max(numbers.values()) + 1)
    return numbers


def class_names(numbers: dict[str, int]) -> list[str]:
    return [BACKGROUND, *(name for name, number in numbers.items() if number)]


def draw(size: tuple[int, int], layers: Iterable[tuple[int, CocoMask]]) -> Stored:
    """Draws each class's outlines, the largest first, so that a lesion shows on its leaf."""
    bitmaps = [(value, mask.open()) for value, mask in layers]
    keys = np.zeros(bitmaps[0][1].shape if bitmaps else size[::-1], np.int32)
    for value, bitmap in sorted(bitmaps, key=lambda layer: -np.count_nonzero(layer[1])):
        keys[bitmap] = value
    return Stored(keys)
