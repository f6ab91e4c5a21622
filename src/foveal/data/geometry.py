"""Resizing and cropping: photos one at a time, and small images a batch at a time."""

import math
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image
from torch.nn import functional

from foveal.data.config import Preprocessing
from foveal.data.images import Pixels, as_image
from foveal.data.photos import Photo
from foveal.keys import Keys, uniforms

Box = tuple[int, int, int, int]

_ASPECT_RANGE = (3 / 4, 4 / 3)
_CROP_ATTEMPTS = 10
_MIRRORED = 4
_TOO_SMALL_TO_LOOP_OVER = 64


def resampling(name: str) -> Image.Resampling:
    return Image.Resampling[name.upper()]


def evaluation_view(photo: Photo, preprocessing: Preprocessing) -> Pixels:
    """Resize to image_size / crop_ratio and keep the centre, as timm does."""
    size = preprocessing.image_size
    side = max(1, math.floor(size / preprocessing.crop_ratio))
    if preprocessing.fit == "squash":
        width = height = side
    else:
        width, height = (int(side * length / min(photo.size)) for length in photo.size)
    image = _resized(photo, (width, height), preprocessing.interpolation)
    left, top = round((width - size) / 2), round((height - size) / 2)
    return np.asarray(image.crop((left, top, left + size, top + size)))


def simple_crop(photo: Photo, size: int, interpolation: str, key: int) -> Pixels:
    """DeiT III's crop: the shorter side becomes `size`, and the borders are mirrored."""
    width, height = (int(size * length / min(photo.size)) for length in photo.size)
    pixels = np.asarray(_resized(photo, (width, height), interpolation))
    padded = np.pad(pixels, (*[(_MIRRORED, _MIRRORED)] * 2, (0, 0)), mode="reflect")
    places = np.array(padded.shape[:2]) - size + 1
    top, left = (uniforms(np.array([key], np.uint64), "crop", 2)[0] * places).astype(int)
    return padded[top : top + size, left : left + size]


def resized_crop(photo: Photo, box: Box, size: int, interpolation: str) -> Pixels:
    """At a coarser decoding the box grows to whole pixels, of which it keeps at least `size`."""
    left, top, right, bottom = box
    step = photo.reduction_for(min(right - left, bottom - top) / size)
    pixels = photo.pixels(step)
    crop = pixels[top // step : -(-bottom // step), left // step : -(-right // step)]
    if interpolation not in ("bilinear", "bicubic"):
        return np.asarray(as_image(crop).resize((size, size), resampling(interpolation)))
    # With antialiasing these are Pillow's filters, but vectorised.
    planes = torch.from_numpy(np.array(crop, order="C"))[None].permute(0, 3, 1, 2)
    resized = functional.interpolate(planes, (size, size), mode=interpolation, antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def _resized(photo: Photo, size: tuple[int, int], interpolation: str) -> Image.Image:
    """A photo is decoded at least twice as finely as its result, so that the filter decides."""
    step = photo.reduction_for(
        min(old / new for old, new in zip(photo.size, size, strict=True)) / 2
    )
    box = (0, 0, photo.size[0] / step, photo.size[1] / step)
    return as_image(photo.pixels(step)).resize(size, resampling(interpolation), box)


def resized_crop_box(width: int, height: int, min_area: float, key: int) -> Box:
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


def mirror(images: NDArray[Any], flips: NDArray[np.bool_]) -> None:
    """In place."""
    if images.shape[3:] == (3,) and images.shape[2] > _TOO_SMALL_TO_LOOP_OVER:
        from foveal.data import pixel_kernels

        for index in np.flatnonzero(flips):
            pixel_kernels.mirror(images[index])
    else:
        images[flips] = images[flips, :, ::-1]


def draw_flips(chance: float, keys: Keys) -> NDArray[np.bool_]:
    return uniforms(keys, "flip", 1)[:, 0] < chance
