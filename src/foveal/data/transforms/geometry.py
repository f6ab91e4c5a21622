"""Resizing and cropping: large images one at a time, and small ones a batch at a time."""

import math
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image
from torch.nn import functional

from foveal.data.images.decode import Pixels, as_image
from foveal.data.images.lazy import LazyImage
from foveal.rng import Keys, uniforms

Box = tuple[int, int, int, int]
Size = tuple[int, int]

REFLECTED = 4
_ASPECT_RANGE = (3 / 4, 4 / 3)
_CROP_ATTEMPTS = 10
_TOO_SMALL_TO_LOOP_OVER = 64
_STRIP_ASPECT = 32
_FILTER_REACH = 4


def resampling(name: str) -> Image.Resampling:
    return Image.Resampling[name.upper()]


def crop_and_resize(image: LazyImage, box: Box, size: Size, interpolation: str) -> Pixels:
    """Resizes a box of the image. A coarser decoding grows it by under one pixel of the result."""
    (left, top, right, bottom), (width, height) = box, size
    step = image.reduction_for(min((right - left) / width, (bottom - top) / height))
    pixels = image.pixels(step)
    crop = pixels[top // step : -(-bottom // step), left // step : -(-right // step)]
    if interpolation not in ("bilinear", "bicubic"):
        return np.asarray(as_image(crop).resize(size, resampling(interpolation)))
    # With antialiasing these are Pillow's filters, but vectorised.
    planes = torch.from_numpy(np.array(crop, order="C"))[None].permute(0, 3, 1, 2)
    resized = functional.interpolate(planes, (height, width), mode=interpolation, antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def resize_and_crop(image: LazyImage, size: Size, box: Box, interpolation: str) -> Pixels:
    """Cuts a box out of the resized image, with black where it reaches outside.

    Resizing only the box rounds a little differently, so it is kept for thin strips, which could
    take gigabytes if they were enlarged whole.
    """
    if max(size) <= max(_STRIP_ASPECT * min(size), *image.size):
        return np.asarray(_resized(image, size, interpolation).crop(box))
    left, top, right, bottom = box
    x, y = max(0, left), max(0, top)
    inside = (x, y, min(right, size[0]), min(bottom, size[1]))
    part = _enlarged_part(image, size, inside, interpolation)
    return np.asarray(part.crop((left - x, top - y, right - x, bottom - y)))


def resize_and_reflect(image: LazyImage, size: Size, box: Box, interpolation: str) -> Pixels:
    """Like `resize_and_crop`, with reflection where the box reaches outside, by up to REFLECTED."""
    left, top, right, bottom = box
    # The box, and around it all that a reflected border could show.
    x, y = max(0, left - 2 * REFLECTED), max(0, top - 2 * REFLECTED)
    around = (x, y, min(size[0], right + 2 * REFLECTED), min(size[1], bottom + 2 * REFLECTED))
    pixels = resize_and_crop(image, size, around, interpolation)
    padded = np.pad(pixels, (*[(REFLECTED, REFLECTED)] * 2, (0, 0)), mode="reflect")
    x, y = x - REFLECTED, y - REFLECTED
    return padded[top - y : bottom - y, left - x : right - x]


def _enlarged_part(image: LazyImage, size: Size, box: Box, interpolation: str) -> Image.Image:
    corners = np.reshape(box, (2, 2)) / size * image.size
    # Pillow holds a box in float32, too coarse far along a strip, so the rest is cut off first.
    left, top = np.maximum(0, corners[0].astype(int) - _FILTER_REACH)
    right, bottom = corners[1].astype(int) + _FILTER_REACH
    near = as_image(image.pixels(1)[top:bottom, left:right])
    within = tuple((corners - (left, top)).ravel().tolist())
    return near.resize((box[2] - box[0], box[3] - box[1]), resampling(interpolation), within)


def _resized(image: LazyImage, size: Size, interpolation: str) -> Image.Image:
    """Decodes at no less than twice the size, so that the filter decides the result's look."""
    step = image.reduction_for(min(image.size[0] / size[0], image.size[1] / size[1]) / 2)
    box = (0, 0, image.size[0] / step, image.size[1] / step)
    return as_image(image.pixels(step)).resize(size, resampling(interpolation), box)


def resized_crop_box(width: int, height: int, min_area: float, key: int, around: float = 1) -> Box:
    """Draws Inception's crop (Szegedy et al., 2015), with an aspect ratio `around` the given."""
    narrowest, widest = (around * limit for limit in _ASPECT_RANGE)
    draws = uniforms(np.array([key], np.uint64), "crop", 4 * _CROP_ATTEMPTS)
    for area_draw, aspect_draw, x_draw, y_draw in draws.reshape(-1, 4).tolist():
        area = width * height * (min_area + (1 - min_area) * area_draw)
        aspect = narrowest * (widest / narrowest) ** aspect_draw
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(x_draw * (width - across + 1)), int(y_draw * (height - down + 1))
            return left, top, left + across, top + down
    across = min(width, round(height * widest) or 1)
    down = min(height, round(width / narrowest) or 1)
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def draw_shifts(most: int, keys: Keys) -> NDArray[np.int64]:
    """Draws an (x, y) of up to `most` pixels each way for each key."""
    return (uniforms(keys, "shift", 2)[:, ::-1] * (2 * most + 1)).astype(np.int64) - most


def shift_each(images: Pixels, shifts: NDArray[np.int64]) -> Pixels:
    """Moves each image of a batch left and up by its (x, y), filling with black."""
    (count, height, width, _), most = images.shape, int(np.abs(shifts).max())
    padded = np.pad(images, ((0, 0), (most, most), (most, most), (0, 0)))
    left, top = shifts.T + most
    windows = sliding_window_view(padded, (height, width), axis=(1, 2))
    return np.ascontiguousarray(windows[np.arange(count), top, left].transpose(0, 2, 3, 1))


def mirror(images: NDArray[Any], flips: NDArray[np.bool_]) -> None:
    """Flips the chosen images of a batch horizontally, in place."""
    if images.shape[3:] == (3,) and images.shape[2] > _TOO_SMALL_TO_LOOP_OVER:
        from foveal.data.transforms import pixel_kernels

        for index in np.flatnonzero(flips):
            pixel_kernels.mirror(images[index])
    else:
        images[flips] = images[flips, :, ::-1]


def draw_flips(chance: float, keys: Keys) -> NDArray[np.bool_]:
    return uniforms(keys, "flip", 1)[:, 0] < chance
