"""Images of one size, in one array."""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from foveal.data.images.decode import Pixels, as_image
from foveal.data.stores.base import Identities, Images, Indices, identities_of


@dataclass(frozen=True)
class ImageArray(Images):
    origin: str
    pixels: Pixels
    """Of shape (count, height, width, 1 or 3)."""
    rows: Indices
    """Where each image stood in its file."""

    @classmethod
    def of(cls, origin: str, pixels: Pixels) -> Self:
        return cls(origin, pixels.reshape(*pixels.shape[:3], -1), np.arange(len(pixels)))

    def __len__(self) -> int:
        return len(self.pixels)

    def open(self, index: int) -> Image.Image:
        return as_image(self.pixels[index])

    def name(self, index: int) -> str:
        return f"{self.origin}#{self.rows[index]}"

    def take(self, indices: Indices) -> Self:
        return type(self)(self.origin, self.pixels[indices], self.rows[indices])

    def identities(self) -> Identities:
        marks = (hashlib.sha256(image.tobytes()).digest() for image in self.pixels)
        return identities_of(marks, len(self))

    def digest(self) -> bytes:
        return hashlib.sha256(np.ascontiguousarray(self.pixels).data).digest()
