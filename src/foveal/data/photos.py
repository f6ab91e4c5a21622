"""An image whose size is known before it is decoded, so that no more is decoded than is needed."""

from abc import ABC, abstractmethod

import numpy as np
import simplejpeg

from foveal.data.images import SIDEWAYS, Pixels, decode_image, opening, orientation_of
from foveal.data.stores.base import EncodedImages, Images

Box = tuple[int, int, int, int]
"""Left, top, right and bottom."""

REDUCTIONS = (1, 2, 4, 8)
# For each EXIF orientation, the steps along the stored rows and columns.
_STEPS = {2: (1, -1), 3: (-1, -1), 4: (-1, 1), 6: (-1, 1), 7: (-1, -1), 8: (1, -1)}
_FRAME_MARKERS, _SCAN_MARKER, _END_OF_IMAGE = b"\xc0\xc1\xc2", 0xDA, b"\xff\xd9"
# Colour is stored coarsely and interpolated, so a row depends on some below it.
_MARGIN = 32


class Photo(ABC):
    size: tuple[int, int]
    """Its width and height when upright."""
    most_reduction = 1

    @abstractmethod
    def pixels(self, reduction: int, box: Box | None = None) -> Pixels:
        """Upright RGB, with each side divided by one of REDUCTIONS and rounded up.

        With a `box`, given at the full size, what lies outside it may hold anything.
        """

    def reduction_for(self, spare: float) -> int:
        """The coarsest decoding of an image that is `spare` times as fine as needed."""
        return max(r for r in REDUCTIONS if r <= max(1, min(spare, self.most_reduction)))


def open_photo(images: Images, index: int) -> Photo:
    if not isinstance(images, EncodedImages):
        return _Decoded(np.asarray(images.open(index)))
    content, name = images.content(index), images.name(index)
    with opening(name, content) as header:
        is_plain = header.format in ("JPEG", "MPO") and header.mode in ("RGB", "L")
        if is_plain and (height_at := _find_height(content)):
            return _Jpeg(content, name, header.size, orientation_of(header), height_at)
    return _Decoded(np.asarray(decode_image(content, name)))


class _Decoded(Photo):
    def __init__(self, pixels: Pixels) -> None:
        self._pixels, self.size = pixels, (pixels.shape[1], pixels.shape[0])

    def pixels(self, reduction: int, box: Box | None = None) -> Pixels:
        return self._pixels


class _Jpeg(Photo):
    """A JPEG holds each block's coarse form apart from its detail, and its rows in order. So both
    the detail and the rows below a crop can be left undecoded."""

    def __init__(
        self, content: bytes, name: str, size: tuple[int, int], orientation: int, height_at: int
    ) -> None:
        self._content, self._name, self._stored_size = content, name, size
        self._height_at, self._is_sideways = height_at, orientation in SIDEWAYS
        self._steps = _STEPS.get(orientation, (1, 1))
        self.size = size[::-1] if self._is_sideways else size
        self.most_reduction = REDUCTIONS[-1]

    def pixels(self, reduction: int, box: Box | None = None) -> Pixels:
        (width, height), (down, across) = self._stored_size, self._steps
        first, last = (0, height) if box is None else box[::2] if self._is_sideways else box[1::2]
        rows = min(height, (last if down > 0 else height - first) + _MARGIN)
        before, after = (
            self._content[: self._height_at],
            memoryview(self._content)[self._height_at + 2 :],
        )
        pixels = np.empty((-(-height // reduction), -(-width // reduction), 3), np.uint8)
        least = {"min_width": pixels.shape[1], "min_height": -(-rows // reduction)}
        try:
            # Told that the image ends sooner, the decoder passes over the rest, with a warning.
            shortened = b"".join([before, rows.to_bytes(2), after])
            decoded = simplejpeg.decode_jpeg(
                shortened, buffer=pixels, strict=False, **least if reduction > 1 else {}
            )
        except (ValueError, KeyError):
            decoded = None
        if decoded is None or decoded.shape[1] != pixels.shape[1]:
            # What can be read is for Pillow to say, as everywhere else.
            return np.asarray(decode_image(self._content, self._name).reduce(reduction))
        pixels = pixels[::down, ::across]
        return pixels.swapaxes(0, 1) if self._is_sideways else pixels


def _find_height(content: bytes) -> int | None:
    """Where a JPEG states its height; None if the file is unusual, or breaks off."""
    at, found = 2, None
    while content[at : at + 1] == b"\xff" and at + 4 < len(content):
        if content[at + 1] in _FRAME_MARKERS:
            found = at + 5
        elif content[at + 1] == _SCAN_MARKER:
            return found if content.rfind(_END_OF_IMAGE) > at else None
        at += 2 + int.from_bytes(content[at + 2 : at + 4])
    return None
