"""How an image is shown to a detector: whole, augmented, or in tiles. Sizes are (width, height)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.data.config import AugmentConfig, Preprocessing
from foveal.data.images.decode import Pixels
from foveal.data.images.lazy import DecodedImage, LazyImage
from foveal.data.transforms.geometry import Size, resize_and_crop
from foveal.data.transforms.paired import View, draw_view
from foveal.errors import InputError
from foveal.tasks.detection.data.samples import CLASS, CROWD, KIND, Objects

_OVERLAP, _MARGIN, _MOST_PIXELS = 0.25, 8, 2**29
_LEAST_VISIBLE = 0.25
NO_OBJECT = (0.0, 0.0, 1.0, 1.0, -1.0)
"""The row that pads an image's targets: a unit box of the class -1."""


class Window(NamedTuple):
    view: View
    is_coarse: bool = False
    """Whether finer tiles show the same part of the image."""

    def claims(self, boxes: NDArray[np.float32]) -> NDArray[np.bool_]:
        """Which boxes count: not those that its edge cuts, or that a finer tile shows whole."""
        view = self.view
        is_inner = np.r_[
            np.greater(view.corner, 0), np.add(view.corner, view.output) < view.resized
        ]
        gaps = np.c_[boxes[:, :2], view.output - boxes[:, 2:4]]
        is_small = (boxes[:, 2:4] - boxes[:, :2] < np.multiply(view.output, _OVERLAP / 3)).all(1)
        return ~((gaps < _MARGIN) & is_inner).any(1) & ~(is_small & self.is_coarse)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Framing:
    preprocessing: Preprocessing
    tile_scale: float | None = None
    """If given, an image is resized by this factor and cut into tiles."""
    longest_side: int | None = None
    """If given, image_size is that of the shorter side, up to this, and nothing is padded."""

    def whole(self, size: Size) -> View:
        view = draw_view(size, self.preprocessing)
        if self.longest_side is None:
            return view
        scale = min(min(view.output) / min(size), self.longest_side / max(size))
        # As Transformers' image processors round.
        shorter = max(1, round(scale * min(size)))
        longer = int(scale * max(size) + 1e-6)
        resized = (shorter, longer) if size[0] <= size[1] else (longer, shorter)
        return replace(view, output=resized, resized=resized, corner=(0, 0))

    def windows(self, size: Size) -> list[Window]:
        """Tiles at halving scales, until one shows all. Each object lies whole in one of them."""
        if (scale := self.tile_scale) is None:
            return [Window(self.whole(size))]
        if scale > 1 and math.prod(size) * scale**2 > _MOST_PIXELS:
            raise InputError(
                f"An image of {size[0]}x{size[1]} would be enlarged to over {_MOST_PIXELS:,} "
                "pixels. Give a smaller --detection.scale."
            )
        view, windows = draw_view(size, self.preprocessing), list[Window]()
        while True:
            resized = _scaled(size, scale)
            lefts, tops = map(_starts, resized, view.output)
            corners, is_coarse = [(left, top) for top in tops for left in lefts], bool(windows)
            windows += (
                Window(replace(view, resized=resized, corner=c), is_coarse) for c in corners
            )
            if len(corners) == 1:
                return windows
            scale /= 2

    def augmented(self, size: Size, augment: AugmentConfig, key: int) -> View:
        """Zooms in until the view shows `min_area` of the whole one, or out by as much."""
        view, rng = self.whole(size), np.random.default_rng(key)
        if augment.crops_at_random:
            resized = _scaled(view.resized, math.sqrt(augment.min_area or 1) ** rng.uniform(-1, 1))
            left, top = (np.subtract(resized, view.output) * rng.random(2)).astype(int).tolist()
            smooth = augment.interpolation or view.interpolation
            view = replace(view, resized=resized, corner=(left, top), interpolation=smooth)
        return replace(view, is_flipped=rng.random() < (augment.flip or 0))


def pixels_of(image: LazyImage, windows: list[Window]) -> Iterator[Pixels]:
    """The image is resized once for each scale."""
    if len(windows) == 1:
        yield windows[0].view.image(image)
        return
    scaled = None
    for view, _ in windows:
        if scaled is None or scaled.size != view.resized:
            whole = (0, 0, *view.resized)
            scaled = DecodedImage(resize_and_crop(image, view.resized, whole, view.interpolation))
        (left, top), (width, height) = view.corner, view.output
        part = scaled.pixels(1)[max(0, top) : top + height, max(0, left) : left + width]
        tile = np.zeros((height, width, 3), np.uint8)
        tile[max(0, -top) :, max(0, -left) :][: len(part), : part.shape[1]] = part
        yield tile


def targets_in(view: View, objects: Objects) -> Tensor:
    """Rows of x0, y0, x1, y1 and the class, without crowds and what the view all but hides."""
    boxes = view.boxes(objects[:, :4])
    whole = (
        (objects[:, 2:4] - objects[:, :2]).prod(1) * math.prod(view.resized) / math.prod(view.size)
    )
    is_shown = (boxes[:, 2:] - boxes[:, :2]).prod(1) > _LEAST_VISIBLE * whole
    rows = np.c_[boxes, objects[:, CLASS]][is_shown & (objects[:, KIND] != CROWD)]
    return torch.from_numpy(rows).float()


def padded(targets: list[Tensor]) -> Tensor:
    """(samples, rows, 5), filled up with `NO_OBJECT`."""
    padding = torch.tensor(NO_OBJECT).to(targets[0].device, non_blocking=True)
    batch = padding.repeat(len(targets), max(1, *map(len, targets)), 1)
    for rows, own in zip(batch, targets, strict=True):
        rows[: len(own)] = own
    return batch


def _scaled(size: Size, scale: float) -> Size:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _starts(length: int, tile: int) -> list[int]:
    if length <= tile:
        return [round((length - tile) / 2)]
    count = 1 + math.ceil((length - tile) / (tile * (1 - _OVERLAP)))
    return np.linspace(0, length - tile, count).round().astype(int).tolist()  # type: ignore[no-any-return]
