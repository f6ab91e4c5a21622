"""An image whose size is known before it is decoded, so that no more is decoded than is needed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import simplejpeg
from PIL import Image

from foveal.data.images.decode import (
    SIDEWAYS,
    Pixels,
    UnknownFormat,
    UnreadableImage,
    decode_image,
    opening,
    orientation_of,
)
from foveal.data.images.tiff import TiffHeader
from foveal.data.stores.base import EncodedImages, Images
from foveal.data.stores.files import ImageFiles

REDUCTIONS = (1, 2, 4, 8)
# For each EXIF orientation, the steps along the stored rows and columns.
_STEPS = {2: (1, -1), 3: (-1, -1), 4: (-1, 1), 6: (-1, 1), 7: (-1, -1), 8: (1, -1)}


class LazyImage(ABC):
    size: tuple[int, int]
    """Width and height after EXIF rotation."""
    most_reduction = 1

    @abstractmethod
    def pixels(self, reduction: int) -> Pixels:
        """Decodes to upright RGB, with each side divided by one of REDUCTIONS and rounded up."""

    def reduction_for(self, spare: float) -> int:
        """Returns the largest reduction for an image that is `spare` times as large as needed."""
        return max(r for r in REDUCTIONS if r <= max(1, min(spare, self.most_reduction)))


def open_lazily(images: Images, index: int) -> LazyImage:
    if not isinstance(images, EncodedImages):
        return DecodedImage(np.asarray(images.open(index)))
    content, name = images.content(index), images.name(index)
    decode = partial(decode_image, content, name, images.decoding)
    if (tiff := TiffHeader.read(content)) and not tiff.is_picture:
        return _Banded(decode, tiff)
    with suppress(UnknownFormat), opening(name, content) as header:
        if header.format in ("JPEG", "MPO") and header.mode in ("RGB", "L"):
            return _Jpeg(content, name, header.size, orientation_of(header))
    return DecodedImage(np.asarray(decode()))


def measure(images: ImageFiles, index: int) -> tuple[tuple[int, int], int]:
    """The image's upright size and its EXIF orientation, from its header where that is possible."""
    with suppress(UnreadableImage), opening(images.name(index)) as image:
        orientation = orientation_of(image)
        return image.size[::-1] if orientation in SIDEWAYS else image.size, orientation
    return open_lazily(images, index).size, 1


class DecodedImage(LazyImage):
    def __init__(self, pixels: Pixels) -> None:
        self._pixels, self.size = pixels, (pixels.shape[1], pixels.shape[0])

    def pixels(self, reduction: int) -> Pixels:
        return self._pixels


class _Banded(LazyImage):
    """A TIFF of many bands, whose size is needed before they are chosen."""

    def __init__(self, decode: Callable[[], Image.Image], header: TiffHeader) -> None:
        self._decode = decode
        self.size = header.size[::-1] if header.orientation in SIDEWAYS else header.size

    def pixels(self, reduction: int) -> Pixels:
        return np.asarray(self._decode())


class _Jpeg(LazyImage):
    """Uses libjpeg's DCT scaling, which decodes at 1/2, 1/4 or 1/8 of the size in less time."""

    def __init__(self, content: bytes, name: str, size: tuple[int, int], orientation: int) -> None:
        self._content, self._name, self._stored_size = content, name, size
        self._orientation = orientation
        self.size = size[::-1] if orientation in SIDEWAYS else size
        self.most_reduction = REDUCTIONS[-1]

    def pixels(self, reduction: int) -> Pixels:
        width, height = (-(-side // reduction) for side in self._stored_size)
        least = {"min_width": width, "min_height": height} if reduction > 1 else {}
        try:
            # Unless strict, it ignores fatal errors too, and returns unwritten memory.
            pixels: Pixels = simplejpeg.decode_jpeg(self._content, strict=True, **least)
        except (ValueError, KeyError):
            # Pillow decides whether a damaged file is readable, as it does for other formats.
            return np.asarray(decode_image(self._content, self._name).reduce(reduction))
        down, across = _STEPS.get(self._orientation, (1, 1))
        pixels = pixels[::down, ::across]
        return pixels.swapaxes(0, 1) if self._orientation in SIDEWAYS else pixels
