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
from foveal.data.images.decode import Pixels, as_image
from foveal.data.images.lazy import LazyImage
from foveal.rng import Keys, uniforms

Box = tuple[int, int, int, int]

_ASPECT_RANGE = (3 / 4, 4 / 3)
_CROP_ATTEMPTS = 10
_MIRRORED = 4
_TOO_SMALL_TO_LOOP_OVER = 64
_STRIP_ASPECT = 32
_FILTER_REACH = 4


def resampling(name: str) -> Image.Resampling:
    return Image.Resampling[name.upper()]


def evaluation_view(photo: LazyImage, preprocessing: Preprocessing) -> Pixels:
    """Resize to image_size / crop_ratio and keep the centre, as timm does."""
    size = preprocessing.image_size
    side = max(1, math.floor(size / preprocessing.crop_ratio))
    if preprocessing.fit == "squash":
        width = height = side
    else:
        width, height = (int(side * length / min(photo.size)) for length in photo.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    box = (left, top, left + size, top + size)
    return np.asarray(_resize_and_crop(photo, (width, height), box, preprocessing.interpolation))


def simple_crop(photo: LazyImage, size: int, interpolation: str, key: int) -> Pixels:
    """DeiT III's crop: the shorter side becomes `size`, and the borders are mirrored."""
    width, height = (int(size * length / min(photo.size)) for length in photo.size)
    places = np.array([height, width]) + 2 * _MIRRORED - size + 1
    top, left = (uniforms(np.array([key], np.uint64), "crop", 2)[0] * places).astype(int).tolist()
    # The crop, and around it all that a mirrored border could show.
    x, y = max(0, left - 3 * _MIRRORED), max(0, top - 3 * _MIRRORED)
    box = (x, y, min(width, left + size + _MIRRORED), min(height, top + size + _MIRRORED))
    pixels = np.asarray(_resize_and_crop(photo, (width, height), box, interpolation))
    padded = np.pad(pixels, (*[(_MIRRORED, _MIRRORED)] * 2, (0, 0)), mode="reflect")
    return padded[top - y : top - y + size, left - x : left - x + size]


def resized_crop(photo: LazyImage, box: Box, size: int, interpolation: str) -> Pixels:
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


def _resize_and_crop(
    photo: LazyImage, size: tuple[int, int], box: Box, interpolation: str
) -> Image.Image:
    """Cuts a box out of the resized photo, with black where it reaches outside.

    Resizing only the box rounds a little differently, so it is kept for thin strips, which could
    take gigabytes if they were enlarged whole.
    """
    if max(size) <= max(_STRIP_ASPECT * min(size), *photo.size):
        return _resized(photo, size, interpolation).crop(box)
    left, top, right, bottom = box
    x, y = max(0, left), max(0, top)
    inside = (x, y, min(right, size[0]), min(bottom, size[1]))
    part = _enlarged_part(photo, size, inside, interpolation)
    return part.crop((left - x, top - y, right - x, bottom - y))


def _enlarged_part(
    photo: LazyImage, size: tuple[int, int], box: Box, interpolation: str
) -> Image.Image:
    corners = np.reshape(box, (2, 2)) / size * photo.size
    # Pillow holds a box in float32, too coarse far along a strip, so the rest is cut off first.
    left, top = np.maximum(0, corners[0].astype(int) - _FILTER_REACH)
    right, bottom = corners[1].astype(int) + _FILTER_REACH
    near = as_image(photo.pixels(1)[top:bottom, left:right])
    within = tuple((corners - (left, top)).ravel().tolist())
    return near.resize((box[2] - box[0], box[3] - box[1]), resampling(interpolation), within)


def _resized(photo: LazyImage, size: tuple[int, int], interpolation: str) -> Image.Image:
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
        from foveal.data.transforms import pixel_kernels

        for index in np.flatnonzero(flips):
            pixel_kernels.mirror(images[index])
    else:
        images[flips] = images[flips, :, ::-1]


def draw_flips(chance: float, keys: Keys) -> NDArray[np.bool_]:
    return uniforms(keys, "flip", 1)[:, 0] < chance
