"""Loops over a uint8 RGB image that are several times as fast as Pillow's, to within one level."""

import math
from typing import Any

import numpy as np
from numba import njit

from foveal.data.images.decode import Pixels

_kernel = njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract", "nnan", "nsz"})
_ZERO, _ONE, _TOP = np.float32(0), np.float32(1), np.float32(255)


@_kernel
def warp(pixels: Pixels, matrix: Any, fill: Any, is_cubic: bool) -> Pixels:
    """Pillow's affine transform."""
    height, width, _ = pixels.shape
    a, b, c, d, e, f = matrix
    source, result = pixels.reshape(-1).astype(np.float32), np.empty_like(pixels)
    for y in range(height):
        for x in range(width):
            at_x, at_y = a * (x + 0.5) + b * (y + 0.5) + c, d * (x + 0.5) + e * (y + 0.5) + f
            if not (0 <= at_x < width and 0 <= at_y < height):
                result[y, x, 0], result[y, x, 1], result[y, x, 2] = fill
                continue
            (column, across), (row, down) = _taps(at_x - 0.5, is_cubic), _taps(at_y - 0.5, is_cubic)
            red = green = blue = _ZERO
            for i in range(4):
                start = width * min(max(row + i, 0), height - 1)
                for j in range(4):
                    # An unsigned index spares Numba the test for a negative one.
                    at = np.uint64(3 * (start + min(max(column + j, 0), width - 1)))
                    weight = down[i] * across[j]
                    red += weight * source[at]
                    green += weight * source[at + np.uint64(1)]
                    blue += weight * source[at + np.uint64(2)]
            result[y, x, 0], result[y, x, 1], result[y, x, 2] = (
                _byte(red),
                _byte(green),
                _byte(blue),
            )
    return result


@_kernel
def slide(pixels: Pixels, shear: float, distance: float, fill: Any, is_cubic: bool) -> Pixels:
    """Shears and translates horizontally. One set of filter weights serves a whole row."""
    height, width, _ = pixels.shape
    result, padded = np.empty_like(pixels), np.empty(3 * (width + 4), np.float32)
    for y in range(height):
        offset, source, row = shear * (y + 0.5) + distance, pixels[y].ravel(), result[y].ravel()
        first, (w0, w1, w2, w3) = _taps(offset, is_cubic)
        start = min(max(math.ceil(-offset - 0.5), 0), width)
        end = min(max(math.ceil(width - offset - 0.5), start), width)
        inner = padded[6:]
        for index in range(3 * width):
            inner[index] = source[index]
        for index in range(6):
            padded[index], inner[3 * width + index] = source[index % 3], source[index % 3 - 3]
        taps, moved = padded[3 * (start + first + 2) :], row[3 * start : 3 * end]
        for i in range(len(moved)):
            moved[i] = _byte(w0 * taps[i] + w1 * taps[i + 3] + w2 * taps[i + 6] + w3 * taps[i + 9])
        for span in (range(start), range(end, width)):
            for x in span:
                result[y, x, 0], result[y, x, 1], result[y, x, 2] = fill
    return result


@_kernel
def transposed(pixels: Pixels) -> Pixels:
    height, width, _ = pixels.shape
    result = np.empty((width, height, 3), np.uint8)
    for x in range(width):
        for y in range(height):
            for channel in range(3):
                result[x, y, channel] = pixels[y, x, channel]
    return result


@_kernel
def blend(plain: Pixels, pixels: Pixels, factor: float) -> Pixels:
    """Interpolates from `plain` at factor 0 to `pixels` at 1, and extrapolates beyond."""
    first, second, weight = plain.reshape(-1), pixels.reshape(-1), np.float32(factor)
    result = np.empty_like(first)
    for index in range(len(first)):
        start = np.float32(first[index])
        result[index] = _byte(start + weight * (np.float32(second[index]) - start))
    return result.reshape(pixels.shape)


@_kernel
def greyed(pixels: Pixels) -> Pixels:
    source = pixels.reshape(-1, 3)
    result = np.empty_like(source)
    for index in range(len(source)):
        red, green, blue = source[index, 0], source[index, 1], source[index, 2]
        grey = (19595 * red + 38470 * green + 7471 * blue + 0x8000) >> 16  # ITU-R 601, as Pillow.
        result[index, 0] = result[index, 1] = result[index, 2] = grey
    return result.reshape(pixels.shape)


@_kernel
def mirror(pixels: Pixels) -> None:
    """Flips horizontally, in place."""
    height, width, _ = pixels.shape
    for y in range(height):
        for x in range(width // 2):
            for channel in range(3):
                left, right = pixels[y, x, channel], pixels[y, np.uint64(width - 1 - x), channel]
                pixels[y, x, channel], pixels[y, np.uint64(width - 1 - x), channel] = right, left


@njit(inline="always")
def _taps(at: float, is_cubic: bool) -> Any:
    """The first of the four nearest pixels, and their weights. Pillow's cubic has a = -1 here."""
    below = math.floor(at)
    t = np.float32(at - below)
    u = _ONE - t
    cubic = (-t * u * u, u + t * u * u, t + t * t * u, -t * t * u)
    return below - 1, cubic if is_cubic else (_ZERO, u, t, _ZERO)


@njit(inline="always")
def _byte(value: Any) -> Any:
    return np.uint8(np.int32(min(max(value, _ZERO), _TOP)))
