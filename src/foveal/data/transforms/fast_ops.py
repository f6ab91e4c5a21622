"""RandAugment's operations on arrays, under the names and with the arguments that timm's have."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from foveal.data.images.decode import Pixels
from foveal.data.transforms.pixel_kernels import blend, greyed, slide, transposed, warp

Operation = Callable[..., Pixels]

FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)


def _shear(pixels: Pixels, factor: float, fillcolor: Any, resample: int) -> Any:
    return slide(pixels, float(factor), 0.0, fillcolor, resample == Image.Resampling.BICUBIC)


def _translate(pixels: Pixels, distance: float, fillcolor: Any, resample: int) -> Any:
    return slide(pixels, 0.0, float(distance), fillcolor, resample == Image.Resampling.BICUBIC)


def _translate_by_fraction(pixels: Pixels, fraction: float, **options: Any) -> Any:
    return _translate(pixels, fraction * pixels.shape[1], **options)


def _downwards(move: Operation, pixels: Pixels, amount: float, **options: Any) -> Any:
    return transposed(move(transposed(pixels), amount, **options))


def _rotate(pixels: Pixels, degrees: float, fillcolor: Any, resample: int) -> Any:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x, y = pixels.shape[1] / 2, pixels.shape[0] / 2
    matrix = cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y
    return warp(pixels, matrix, fillcolor, resample == Image.Resampling.BICUBIC)


def _enhance(plain: Callable[[Pixels], Pixels], pixels: Pixels, factor: float, **_: Any) -> Any:
    return blend(plain(pixels), pixels, float(factor))


def _grey(pixels: Pixels) -> Any:
    return greyed(pixels)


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


def _invert(pixels: Pixels, **_: Any) -> Pixels:
    return ~pixels


def _posterize(pixels: Pixels, bits: int, **_: Any) -> Pixels:
    return pixels & np.uint8(0xFF00 >> min(max(bits, 0), 8) & 0xFF)


# No closures: a spawned loader worker gets them by pickle.
OPERATIONS: dict[str, Operation] = {
    "shear_x": _shear,
    "shear_y": partial(_downwards, _shear),
    "translate_x_abs": _translate,
    "translate_y_abs": partial(_downwards, _translate),
    "translate_x_rel": _translate_by_fraction,
    "translate_y_rel": partial(_downwards, _translate_by_fraction),
    "rotate": _rotate,
    "brightness": partial(_enhance, np.zeros_like),
    "color": partial(_enhance, _grey),
    "contrast": partial(_enhance, _mean_grey),
    "sharpness": partial(_enhance, _smoothed),
    "invert": _invert,
    "posterize": _posterize,
    "solarize": _solarize,
    "solarize_add": _solarize_add,
}
