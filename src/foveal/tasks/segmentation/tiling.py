"""How an image is scaled and cut into tiles. An image that is resized whole is a single tile.

Sizes and corners are (width, height) and (left, top), as in Pillow.
"""

import math
from dataclasses import dataclass

import numpy as np

from foveal.data.config import Preprocessing
from foveal.data.images.decode import Pixels
from foveal.data.images.lazy import LazyImage
from foveal.data.transforms.geometry import Size, resize_and_crop
from foveal.errors import InputError
from foveal.tasks.segmentation.config import GRID, TileConfig

_MOST_PIXELS = 2**29


@dataclass(frozen=True)
class Tiling:
    preprocessing: Preprocessing
    config: TileConfig

    def __post_init__(self) -> None:
        if any(side % GRID for side in self.tile):
            height, width = (max(1, round(side / GRID)) * GRID for side in self.preprocessing.shape)
            raise InputError(
                f"In segmentation the sides of image_size are multiples of {GRID}. "
                f"Use {height if height == width else f'{height}x{width}'}."
            )

    @property
    def tile(self) -> Size:
        return self.preprocessing.shape[::-1]

    def scaled(self, size: Size) -> Size:
        """The size at which the model sees an image."""
        if not self.config.tiles:
            return self.tile
        side = self.config.shorter_side
        scale = side / min(size) if side else self.config.scale or 1
        width, height = (max(1, round(each * scale)) for each in size)
        if scale > 1 and width * height > _MOST_PIXELS:
            raise InputError(
                f"An image of {size[0]}x{size[1]} would be enlarged to {width}x{height}, which is "
                f"over {_MOST_PIXELS:,} pixels. Give a smaller --segmentation.scale."
            )
        return width, height

    def scale(self, image: LazyImage) -> Pixels:
        size = self.scaled(image.size)
        if size == image.size:
            return image.pixels(1)
        return resize_and_crop(image, size, (0, 0, *size), self.preprocessing.interpolation)

    def starts(self, scaled: Size) -> tuple[list[int], list[int]]:
        """The tiles' left edges and their top edges. The last may reach past the image."""
        overlap = self.config.overlap or 0
        return _starts(scaled[0], self.tile[0], overlap), _starts(scaled[1], self.tile[1], overlap)

    def corners(self, scaled: Size) -> list[Size]:
        """Row by row."""
        lefts, tops = self.starts(scaled)
        return [(left, top) for top in tops for left in lefts]

    def without_overlap(self) -> "Tiling":
        return Tiling(self.preprocessing, self.config.model_copy(update={"overlap": None}))


def cut(pixels: Pixels, corner: Size, size: Size, fill: int = 0) -> Pixels:
    """A window of an image or a mask, with `fill` where it reaches outside."""
    (left, top), (width, height) = corner, size
    window = np.full((height, width, *pixels.shape[2:]), fill, pixels.dtype)
    part = pixels[max(0, top) : top + height, max(0, left) : left + width]
    window[max(0, -top) :, max(0, -left) :][: part.shape[0], : part.shape[1]] = part
    return window


def _starts(length: int, tile: int, overlap: float) -> list[int]:
    last = max(0, math.ceil((length - tile) / GRID))
    step = max(1, int(tile * (1 - overlap) / GRID))
    places = np.linspace(0, last, 1 + math.ceil(last / step))
    return [GRID * int(place + 0.5) for place in places]
