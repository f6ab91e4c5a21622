"""Draws where to crop, so that rare classes are seen often."""

import numpy as np

from foveal.data.images.decode import Pixels
from foveal.data.transforms.geometry import Size
from foveal.tasks.segmentation.config import SegmentationConfig
from foveal.tasks.segmentation.data.legend import IGNORE

_ATTEMPTS = 10
_PIXELS_SEARCHED = 256**2


def draw_corner(
    mask: Pixels, crop: Size, config: SegmentationConfig, rng: np.random.Generator, grid: int = 1
) -> Size:
    """A crop's left and top, as multiples of `grid`. They are negative if it exceeds the mask."""
    spare = np.subtract(mask.shape[::-1], crop)
    low, high = np.minimum(spare, 0) // grid, np.maximum(spare, 0) // grid
    for _ in range(_ATTEMPTS):
        place = rng.integers(low, high, endpoint=True)
        if rng.random() < config.rare_crops and (pixel := _on_any_class(mask, rng)):
            around = (pixel - rng.uniform(0.2, 0.8, 2) * crop) / grid
            place = np.where(spare > 0, around.round().clip(low, high), place)
        left, top = (grid * int(each) for each in place)
        window = mask[max(0, top) : top + crop[1], max(0, left) : left + crop[0]]
        if config.max_class_share == 1 or _largest_share(window) <= config.max_class_share:
            break
    return left, top


def _on_any_class(mask: Pixels, rng: np.random.Generator) -> Size | None:
    """A pixel of a class, with all classes in the mask equally likely."""
    step = 1 + int((mask.size / _PIXELS_SEARCHED) ** 0.5)
    left, top = rng.integers(min(step, *mask.shape), size=2)
    coarse = np.ascontiguousarray(mask[top::step, left::step])
    if not len(classes := np.flatnonzero(_counts(coarse))):
        return None
    place = rng.choice(np.flatnonzero(coarse == np.uint8(rng.choice(classes))))
    row, column = divmod(int(place), coarse.shape[1])
    return left + step * column, top + step * row


def _largest_share(mask: Pixels) -> float:
    counts = _counts(mask)
    return float(counts.max() / counts.sum()) if counts.any() else 1


def _counts(mask: Pixels) -> np.ndarray:
    return np.bincount(mask.ravel(), minlength=IGNORE)[:IGNORE]
