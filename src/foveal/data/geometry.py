"""Resizing and cropping: one image at a time on Pillow, a batch at a time on arrays."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

from foveal.data.config import Preprocessing
from foveal.data.images import Pixels
from foveal.keys import Keys, uniforms

_ASPECT_RANGE = (3 / 4, 4 / 3)
_CROP_ATTEMPTS = 10
_MIRRORED = 4


def resampling(name: str) -> Image.Resampling:
    return Image.Resampling[name.upper()]


def evaluation_view(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Resize to image_size / crop_ratio and keep the centre, to the pixel as timm does."""
    size = preprocessing.image_size
    side = max(1, math.floor(size / preprocessing.crop_ratio))
    if preprocessing.fit == "squash":
        width = height = side
    else:
        width, height = (int(side * length / min(image.size)) for length in image.size)
    image = image.resize((width, height), resampling(preprocessing.interpolation))
    left, top = round((width - size) / 2), round((height - size) / 2)
    return image.crop((left, top, left + size, top + size))


def simple_crop(image: Image.Image, size: int, interpolation: str, key: int) -> Pixels:
    """DeiT III's crop: the shorter side becomes `size`, and the borders are mirrored."""
    width, height = (int(size * length / min(image.size)) for length in image.size)
    pixels = np.asarray(image.resize((width, height), resampling(interpolation)))
    padded = np.pad(pixels, (*[(_MIRRORED, _MIRRORED)] * 2, (0, 0)), mode="reflect")
    places = np.array(padded.shape[:2]) - size + 1
    top, left = (uniforms(np.array([key], np.uint64), "crop", 2)[0] * places).astype(int)
    return padded[top : top + size, left : left + size]


def resized_crop_box(
    width: int, height: int, min_area: float, key: int
) -> tuple[int, int, int, int]:
    """Inception's crop (Szegedy et al., 2015): a random area and aspect at a random place."""
    narrowest, widest = _ASPECT_RANGE
    draws = uniforms(np.array([key], np.uint64), "crop", 4 * _CROP_ATTEMPTS)
    for area_draw, aspect_draw, x_draw, y_draw in draws.reshape(-1, 4).tolist():
        area = width * height * (min_area + (1 - min_area) * area_draw)
        aspect = narrowest * (widest / narrowest) ** aspect_draw
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(x_draw * (width - across + 1)), int(y_draw * (height - down + 1))
            return left, top, left + across, top + down
    across, down = min(width, round(height * widest)), min(height, round(width / narrowest))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def shift_each(images: Pixels, most: int, keys: Keys) -> Pixels:
    """Move each image of a batch by up to `most` pixels along each axis, filling with black."""
    count, height, width, _ = images.shape
    padded = np.pad(images, ((0, 0), (most, most), (most, most), (0, 0)))
    top, left = (uniforms(keys, "shift", 2) * (2 * most + 1)).astype(np.int64).T
    windows = sliding_window_view(padded, (height, width), axis=(1, 2))
    return np.ascontiguousarray(windows[np.arange(count), top, left].transpose(0, 2, 3, 1))


def draw_flips(chance: float, keys: Keys) -> NDArray[np.bool_]:
    return uniforms(keys, "flip", 1)[:, 0] < chance
