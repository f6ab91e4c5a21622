"""Pictures for people: masks over their images, and thumbnails for a page."""

import base64
import io

import numpy as np
from PIL import Image

from foveal.data.images.decode import Pixels
from foveal.data.images.masks import Bitmap

MAGENTA, GREEN = (255, 0, 200), (0, 230, 120)


def overlay(image: Pixels, mask: Bitmap, colour: tuple[int, int, int] = MAGENTA) -> Pixels:
    """The object is tinted and outlined and the rest dimmed, so that it shows on any colours."""
    tinted = (0.7 * image + 0.3 * np.array(colour)).astype(np.uint8)
    picture = np.where(mask[..., None], tinted, image // 2)
    reach = max(1, min(mask.shape) // 200)
    padded = np.pad(mask, reach)
    inner = padded[2 * reach :, reach:-reach] & padded[: -2 * reach, reach:-reach]
    inner &= padded[reach:-reach, 2 * reach :] & padded[reach:-reach, : -2 * reach]
    picture[mask & ~inner] = colour
    return picture


def side_by_side(left: Pixels, right: Pixels) -> Image.Image:
    return Image.fromarray(np.hstack([left, np.full_like(left[:, :4], 255), right]))


def as_data_uri(image: Image.Image, side: int = 224) -> str:
    """Small enough to lie inside a page. Tiny images keep every pixel."""
    image, file = image.copy(), io.BytesIO()
    image.thumbnail((side, side))
    kind = "png" if max(image.size) <= 64 else "jpeg"
    image.save(file, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
