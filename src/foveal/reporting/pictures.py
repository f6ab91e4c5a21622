"""Masks drawn over their images."""

import numpy as np

from foveal.data.images import Pixels
from foveal.data.masks import Bitmap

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
