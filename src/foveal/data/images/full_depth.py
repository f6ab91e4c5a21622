"""Gets all 16 bits of a colour image from Pillow, which has no mode that holds them."""

import io
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def is_deep(image: Image.Image) -> bool:
    """Whether an image that is not yet loaded has more than 8 bits to a value."""
    return image.mode.startswith(("I", "F")) or _low_byte_mode(image) is not None


def stored_values(image: Image.Image, content: bytes) -> NDArray[Any]:
    """Decodes an image that is not yet loaded to (height, width, bands), at its full depth."""
    raw_mode = _low_byte_mode(image)
    values = np.atleast_3d(np.asarray(image))
    if raw_mode is None:
        return values
    with Image.open(io.BytesIO(content), formats=[str(image.format)]) as again:
        again.tile = [
            tile._replace(args=(raw_mode, *tile.args[1:]) if type(tile.args) is tuple else raw_mode)
            for tile in again.tile
        ]
        low_bytes = np.asarray(again)
    if raw_mode == "RGBA":
        low_bytes = low_bytes[..., [1, 1, 1, 3]]
    return np.asarray(values.astype(np.uint16) << 8 | low_bytes)


def _low_byte_mode(image: Image.Image) -> str | None:
    """Pillow keeps each value's high byte. Told the other byte order, it keeps the low one."""
    tiles = getattr(image, "tile", None) if image.format in ("PNG", "TIFF") else None
    args = tiles[0].args if tiles else ""
    bands, _, order = (args if isinstance(args, str) else args[0]).partition(";16")
    if order and bands == "LA":  # It has one order only, so its four bytes are read as bands.
        return "RGBA"
    return (
        f"{bands};16{_OTHER_ORDER[order]}" if order and bands in ("RGB", "RGBA", "RGBX") else None
    )
