"""Images of one size, in one array."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.data.config import Bands, Decoding
from foveal.data.images.decode import Pixels, as_image
from foveal.data.images.raster import Raster, range_of, to_uint8
from foveal.data.stores.base import Identities, Images, Indices, identities_of

_MEASURED = 256


@dataclass(frozen=True)
class ImageArray(Images):
    origin: str
    pixels: Pixels
    """Of shape (count, height, width, 1 or 3)."""
    rows: Indices
    """Where each image stood in its file."""
    values: NDArray[Any] | None = None
    """What `pixels` were scaled from, if not from uint8."""
    is_deep: bool = False
    """Whether `values` hold more than 8-bit pictures in a wider type."""

    @classmethod
    def of(cls, origin: str, pixels: Pixels) -> Self:
        return cls(origin, pixels.reshape(*pixels.shape[:3], -1), np.arange(len(pixels)))

    @classmethod
    def of_values(cls, origin: str, values: NDArray[Any]) -> Self:
        """Takes numbers of any type. Stored runs were split and trained on this scaling."""
        values = values.reshape(*values.shape[:3], -1)
        low, high = float(values.min()), float(values.max())
        if values.dtype == np.uint8 and high > 1:
            return cls.of(origin, np.ascontiguousarray(values))
        white = 65535 if values.dtype == np.uint16 and high > 255 else 1 if high <= 1 else 255
        if fits := 0 <= low <= high <= white:
            pixels = np.ascontiguousarray((values * np.float32(255 / white)).round(), np.uint8)
        else:
            sample = values[:: -(-len(values) // _MEASURED)]
            pixels = to_uint8(values, range_of(Raster(image).extremes() for image in sample))
        is_8_bit = fits and white <= 255 and (high > white / 2 or np.array_equal(values, pixels))
        kept = None if values.dtype.kind == "b" or values.dtype == np.uint8 else values
        return cls(origin, pixels, np.arange(len(values)), kept, not is_8_bit)

    def __len__(self) -> int:
        return len(self.pixels)

    def open(self, index: int) -> Image.Image:
        return as_image(self.pixels[index])

    def name(self, index: int) -> str:
        return f"{self.origin}#{self.rows[index]}"

    def take(self, indices: Indices) -> Self:
        values = None if self.values is None else self.values[indices]
        return replace(self, pixels=self.pixels[indices], rows=self.rows[indices], values=values)

    def raster(self, index: int, bands: Bands | None) -> Raster | None:
        return Raster(self.values[index]) if self.is_deep and self.values is not None else None

    def with_decoding(self, decoding: Decoding) -> Self:
        """Scales once and for all, so that loader workers are not sent the values too."""
        if self.values is None:
            return self
        scale = decoding.pixel_range
        return type(self)(
            self.origin, to_uint8(self.values, scale) if scale else self.pixels, self.rows
        )

    def identities(self) -> Identities:
        return self._identities

    @cached_property
    def _identities(self) -> Identities:
        marks = (hashlib.sha256(image.tobytes()).digest() for image in self.pixels)
        return identities_of(marks, len(self))

    def digest(self) -> bytes:
        return hashlib.sha256(np.ascontiguousarray(self.pixels).data).digest()
