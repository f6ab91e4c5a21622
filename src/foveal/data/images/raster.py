"""An image's values as they are stored, and how those of more than 8 bits become pixels."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foveal.data.limits import IMAGE_BYTES, PIXELS, too_large

Range: TypeAlias = tuple[float, float]

_most_pixels = PIXELS
_BYTES_FOR_A_PIXEL = 8
# What programs write where nothing was measured, often without a tag that says so.
_NO_DATA = (-999, -9999, -99999, -999999, -32767, -32768, 32767, 65535, 1 - 2**31, -(2**31))
_NO_DATA_ABOVE = 1e30
_WHITES = (1, 255, 1023, 4095, 16383, 65535)
_FEW_LEVELS = 16
_VALUES_AT_ONCE = 2**20


class Raster(NamedTuple):
    values: NDArray[Any]
    """Of shape (height, width, 1 or 3). uint8 stands for pixels, which no range applies to."""
    missing: NDArray[np.bool_] | None = None
    """The values that the file marks as no data."""
    alpha: NDArray[Any] | None = None
    """Of shape (height, width, 1)."""
    is_inverted: bool = False
    """Whether the lowest value is white."""
    orientation: int = 1
    """The EXIF orientation still to apply."""

    @property
    def is_deep(self) -> bool:
        return self.values.dtype != np.uint8

    def pixels(self, pixel_range: Range | None) -> NDArray[np.uint8]:
        """Scales by this range, or else by the image's own, and blends onto white."""
        if self.is_deep:
            pixels = to_uint8(self.values, pixel_range or range_of([self.extremes()]))
        else:
            pixels = self.values
        if self.is_inverted:
            pixels = ~pixels
        if self.missing is not None:
            pixels = np.where(self.missing, 0, pixels)
        if self.alpha is not None:
            opacity = opacity_of(self.alpha)
            pixels = (pixels * opacity + 255 * (1 - opacity)).round().astype(np.uint8)
        return pixels

    def extremes(self) -> Range | None:
        """The lowest and the highest value that is data, on a grid of about a million at most."""
        step = math.ceil(math.sqrt(self.values.size / _VALUES_AT_ONCE))
        values = self.values[::step, ::step]
        counts = np.isfinite(values)
        if self.missing is not None:
            counts &= ~self.missing[::step, ::step]
        if self.alpha is not None:
            counts &= self.alpha[::step, ::step] > 0
        return _extremes(values[counts].astype(np.float64))


def to_uint8(values: NDArray[Any], pixel_range: Range) -> NDArray[np.uint8]:
    """Maps the range to 0..255 and clips the rest. NaN becomes 0."""
    (low, high), pixels = pixel_range, np.empty(values.shape, np.uint8)
    rows = max(1, _VALUES_AT_ONCE // math.prod(values.shape[1:]))
    for start in range(0, len(values), rows):  # In parts, as each value takes 8 bytes meanwhile.
        part = values[start : start + rows].astype(np.float64).clip(low, high)
        pixels[start : start + rows] = np.nan_to_num((part - low) * (255 / (high - low))).round()
    return pixels


def range_of(extremes: Iterable[Range | None]) -> Range:
    """A range that holds all of these: a usual one if they fill half of it, else a close one."""
    found = [each for each in extremes if each is not None] or [(0.0, 1.0)]
    low, high = min(low for low, _ in found), max(high for _, high in found)
    if low == high:
        low, high = min(low, 0), max(high, 1)
    for white in _WHITES:
        if low >= 0 and high <= white <= 2 * (high - low):
            return 0.0, float(white)
    digits = 2 - math.floor(math.log10(high - low))
    unit = 10.0**-digits
    return round(math.floor(low / unit) * unit, digits), round(
        math.ceil(high / unit) * unit, digits
    )


def opacity_of(alpha: NDArray[Any]) -> NDArray[np.float32]:
    """From 0 to 1. Programs differ on what is opaque in a band of more than 8 bits."""
    whites = (1, 255, 65535) if alpha.dtype.kind == "f" else (255, 65535)
    opaque = next((white for white in whites if not alpha.max() > white), whites[-1])
    return np.nan_to_num(alpha.astype(np.float32) / opaque).clip(0, 1)


@contextmanager
def limited_to(pixels: int) -> Iterator[None]:
    """Makes every decoder, in every thread, refuse smaller images than usual."""
    global _most_pixels
    before, _most_pixels = _most_pixels, min(_most_pixels, pixels)
    try:
        yield
    finally:
        _most_pixels = before


def require_within_limits(pixels: int, bits_per_pixel: int = 0) -> None:
    if pixels > _most_pixels:
        raise ValueError(too_many_pixels())
    most_bytes = min(IMAGE_BYTES, _BYTES_FOR_A_PIXEL * _most_pixels)
    if (size := pixels * bits_per_pixel // 8) > most_bytes:
        raise ValueError(too_large(size, most_bytes))


def too_many_pixels() -> str:
    return f"it is above the limit of {_most_pixels:,} pixels"


def is_about_limits(reason: str) -> bool:
    """Whether an image is unreadable only for its size."""
    return too_many_pixels() in reason or "and the limit is" in reason


def _extremes(values: NDArray[np.float64]) -> Range | None:
    levels, counts = np.unique(values[np.abs(values) < _NO_DATA_ABOVE], return_counts=True)
    is_data = ~np.isin(levels, _NO_DATA)
    if is_data.sum() != 1 or (levels[~is_data] < 0).all():  # 65535 beside one other is white.
        levels, counts = levels[is_data], counts[is_data]
    if len(levels) < _FEW_LEVELS:
        return (float(levels[0]), float(levels[-1])) if len(levels) else None
    # A dead or a hot pixel is rare, and lies far from every other value.
    ends, inner = levels[[0, -1]], levels[[1, -2]]
    is_rare = counts[[0, -1]] <= max(1, counts.sum() / 1000)
    is_far = np.abs(ends - inner) > 10 * (inner[1] - inner[0])
    low, high = np.where(is_rare & is_far, inner, ends).tolist()
    return low, high
