"""One crop, resize, shift and flip, applied alike to an image and to its masks, boxes and points.

Sizes are (width, height), as in Pillow. Coordinates are continuous: pixel i covers [i, i + 1).
"""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from foveal.data.config import AugmentConfig, Preprocessing
from foveal.data.images.decode import Pixels
from foveal.data.images.lazy import LazyImage
from foveal.data.transforms import geometry
from foveal.data.transforms.geometry import REFLECTED, Box, Size
from foveal.rng import uniforms
from foveal.settings import resolved

Coordinates: TypeAlias = NDArray[np.float64]


@dataclass(frozen=True)
class View:
    """Resizes `crop` to `resized`, cuts `output` out of that at `corner`, shifts, and flips."""

    size: Size
    """Of the upright image."""
    output: Size
    resized: Size
    corner: tuple[int, int]
    """Left and top. Negative where the image is padded."""
    crop: Box | None
    """None for the whole image."""
    reflects: bool
    """Whether the padding is a reflection of the image. Otherwise it is black."""
    shift: tuple[int, int]
    """How far the content moves left and up. What it uncovers is black."""
    is_flipped: bool
    interpolation: str

    def image(self, image: LazyImage) -> Pixels:
        """Returns (height, width, 3) uint8. A JPEG is decoded no more finely than needed."""
        if self.crop:
            pixels = geometry.crop_and_resize(image, self.crop, self.output, self.interpolation)
        else:
            cut = geometry.resize_and_reflect if self.reflects else geometry.resize_and_crop
            (left, top), (width, height) = self.corner, self.output
            window = (left, top, left + width, top + height)
            pixels = cut(image, self.resized, window, self.interpolation)
        batch = np.array(pixels[None], order="C")
        if any(self.shift):
            batch = geometry.shift_each(batch, np.array([self.shift]))
        if self.is_flipped:
            geometry.mirror(batch, np.array([True]))
        return batch[0]  # type: ignore[no-any-return]

    def mask(self, mask: NDArray[Any], fill: float = 0) -> NDArray[Any]:
        """Resamples (..., height, width) by nearest neighbour, with `fill` on black padding."""
        return _gather(mask, self.size, self._sources(0), self._sources(1), fill)

    def points(self, xy: ArrayLike) -> Coordinates:
        """Maps (..., 2) to the view. Points that it does not show are not clipped."""
        scale, offset = self._affine()
        return np.asarray(np.multiply(xy, scale) + offset)

    def boxes(self, xyxy: ArrayLike) -> Coordinates:
        """Maps (..., 4) to the view and clips to what it shows. A hidden box gets no area."""
        return _as_boxes(self.points(_corners(xyxy)).clip(*self._shown()))

    def inverse_mask(self, mask: NDArray[Any], fill: float = 0) -> NDArray[Any]:
        """Resamples the view's mask to the image's size, with `fill` where it was cropped away."""
        indices = []
        for length, scale, offset, low, high in zip(
            self.size, *self._affine(), *self._shown(), strict=True
        ):
            centers = (np.arange(length) + 0.5) * scale + offset
            indices.append(np.where((low <= centers) & (centers < high), centers.astype(int), -1))
        return _gather(mask, self.output, indices[0], indices[1], fill)

    def inverse_points(self, xy: ArrayLike) -> Coordinates:
        scale, offset = self._affine()
        return np.asarray(np.subtract(xy, offset) / scale)

    def inverse_boxes(self, xyxy: ArrayLike) -> Coordinates:
        """Maps the view's boxes to the image, and clips them to it."""
        return _as_boxes(self.inverse_points(_corners(xyxy)).clip(0, self.size))

    @property
    def _region(self) -> Coordinates:
        """The corners of the part of the image that is resized."""
        return _corners(self.crop or (0, 0, *self.size))

    def _affine(self) -> tuple[Coordinates, Coordinates]:
        """The scale and offset, along x and y, from the image's coordinates to the view's."""
        start, end = self._region
        scale = self.resized / (end - start)
        offset = -start * scale - self.corner - self.shift
        if self.is_flipped:
            scale[0], offset[0] = -scale[0], self.output[0] - offset[0]
        return scale, offset

    def _shown(self) -> Coordinates:
        """The corners of the part of the view that is not padding."""
        resized = np.array([(0, 0), self.resized], float) - self.corner
        shown = (resized.clip(0, self.output) - self.shift).clip(0, self.output)
        if self.is_flipped:
            shown[:, 0] = self.output[0] - shown[::-1, 0]
        return shown  # type: ignore[no-any-return]

    def _sources(self, axis: int) -> NDArray[np.int64]:
        """For each column (axis 0) or row of the view, the image's nearest one; -1 if black."""
        (start, end), resized = self._region[:, axis], self.resized[axis]
        shifted = np.arange(self.output[axis]) + self.shift[axis]
        places = shifted + self.corner[axis]
        if self.reflects:
            places = np.pad(np.arange(resized), REFLECTED, "reflect")[places + REFLECTED]
        is_shown = (shifted >= 0) & (shifted < len(shifted)) & (places >= 0) & (places < resized)
        nearest = np.where(is_shown, start + (places + 0.5) * (end - start) / resized, -1)
        return nearest.astype(np.int64)[:: -1 if self.is_flipped and axis == 0 else 1]


def draw_view(
    size: Size, preprocessing: Preprocessing, augment: AugmentConfig | None = None, key: int = 0
) -> View:
    """Draws a view of an image of this size from `key`. Without `augment`, the evaluation view."""
    width, height = output = preprocessing.shape[::-1]
    kind, keys = augment and augment.crop, np.array([key], np.uint64)
    crop, shift = None, (0, 0)
    if augment and kind == "resized":
        crop = geometry.resized_crop_box(*size, resolved(augment.min_area), key, width / height)
        resized, corner = output, (0, 0)
    elif kind == "simple":  # DeiT III's crop (Touvron et al., 2022).
        resized = _fitted(size, output, "center")
        places = np.subtract(resized, output)[::-1] + 2 * REFLECTED + 1
        top, left = (uniforms(keys, "crop", 2)[0] * places).astype(int).tolist()
        corner = (left - REFLECTED, top - REFLECTED)
    else:  # As in timm: resize to image_size / crop_ratio, and keep the centre.
        across, down = (max(1, math.floor(side / preprocessing.crop_ratio)) for side in output)
        resized = _fitted(size, (across, down), preprocessing.fit)
        corner = (round((resized[0] - width) / 2), round((resized[1] - height) / 2))
    if augment and augment.shift:
        shift = tuple(geometry.draw_shifts(augment.shift, keys)[0].tolist())
    is_flipped = bool(augment and augment.flip and geometry.draw_flips(augment.flip, keys)[0])
    resampling = (augment and augment.interpolation) or preprocessing.interpolation
    return View(
        size, output, resized, corner, crop, kind == "simple", shift, is_flipped, resampling
    )


def _fitted(size: Size, target: Size, fit: str) -> Size:
    """Scales `size` to cover `target` ("center"), to fit inside it ("pad"), or to equal it."""
    if fit == "squash":
        return target
    (width, height), (across, down) = size, target
    if (across * height >= down * width) == (fit == "center"):
        return across, max(1, across * height // width)
    return max(1, down * width // height), down


def _corners(xyxy: ArrayLike) -> Coordinates:
    boxes = np.asarray(xyxy, float)
    return boxes.reshape(*boxes.shape[:-1], 2, 2)


def _as_boxes(corners: Coordinates) -> Coordinates:
    return np.concatenate([corners.min(-2), corners.max(-2)], -1)


def _gather(
    mask: NDArray[Any], size: Size, columns: NDArray[np.int64], rows: NDArray[np.int64], fill: float
) -> NDArray[Any]:
    if mask.shape[-2:] != size[::-1]:
        raise ValueError(f"expected a mask of shape (..., {size[1]}, {size[0]}), not {mask.shape}")
    result = mask.take(rows, -2).take(columns, -1)
    result[..., rows < 0, :] = result[..., columns < 0] = fill
    return result
