"""RandAugment's operations on arrays, under the names and with the arguments that timm's have."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from foveal.data.images import Pixels
from foveal.data.pixel_kernels import blend, greyed, slide, transposed, warp

Operation = Callable[..., Pixels]

FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)


def _sliding(motion: Callable[[float, int], tuple[float, float]], is_down: bool) -> Operation:
    """`motion` gives the shear and the distance, from the amount and the image's length."""

    def move(pixels: Pixels, amount: float, fillcolor: Any, resample: int) -> Any:
        rows = transposed(pixels) if is_down else pixels
        shear, distance = map(float, motion(amount, rows.shape[1]))
        rows = slide(rows, shear, distance, fillcolor, resample == Image.Resampling.BICUBIC)
        return transposed(rows) if is_down else rows

    return move


def _rotate(pixels: Pixels, degrees: float, fillcolor: Any, resample: int) -> Any:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x, y = pixels.shape[1] / 2, pixels.shape[0] / 2
    matrix = cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y
    return warp(pixels, matrix, fillcolor, resample == Image.Resampling.BICUBIC)


def _enhancer(plain: Callable[[Pixels], Pixels]) -> Operation:
    return lambda pixels, factor, **_: blend(plain(pixels), pixels, float(factor))


def _smoothed(pixels: Pixels) -> Pixels:
    """Pillow's SMOOTH: five parts of the pixel to one of each neighbour, and the border kept."""
    wide, result = pixels.astype(np.uint16), pixels.copy()
    rows = wide[:-2] + wide[1:-1] + wide[2:]
    total = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] + 4 * wide[1:-1, 1:-1]
    result[1:-1, 1:-1] = (total + 6) // 13
    return result


def _mean_grey(pixels: Pixels) -> Pixels:
    return np.full_like(pixels, int(greyed(pixels).sum(dtype=np.uint64) / pixels.size + 0.5))


def _solarize(pixels: Pixels, threshold: int, **_: Any) -> Pixels:
    return pixels ^ ((pixels >= threshold) * np.uint8(255))


def _solarize_add(pixels: Pixels, amount: int, **_: Any) -> Pixels:
    return pixels + (pixels < 128) * np.uint8(amount)  # timm adds 128 at most.


_MOTIONS: dict[str, Callable[[float, int], tuple[float, float]]] = {
    "shear_{}": lambda factor, _: (factor, 0),
    "translate_{}_abs": lambda distance, _: (0, distance),
    "translate_{}_rel": lambda share, length: (0, share * length),
}
OPERATIONS: dict[str, Operation] = {
    **{
        name.format(axis): _sliding(motion, is_down=axis == "y")
        for name, motion in _MOTIONS.items()
        for axis in "xy"
    },
    "rotate": _rotate,
    "brightness": _enhancer(np.zeros_like),
    "color": _enhancer(greyed),
    "contrast": _enhancer(_mean_grey),
    "sharpness": _enhancer(_smoothed),
    "invert": lambda pixels, **_: ~pixels,
    "posterize": lambda pixels, bits, **_: pixels & (0xFF00 >> min(max(bits, 0), 8) & 0xFF),
    "solarize": _solarize,
    "solarize_add": _solarize_add,
}
