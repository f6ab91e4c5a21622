"""Pictures for people: masks and heat maps over their images, and thumbnails for a page."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from foveal.data.images.decode import Pixels
from foveal.data.images.masks import Bitmap
from foveal.reporting.text import printable

MAGENTA, GREEN = (255, 0, 200), (0, 230, 120)
_PANEL, _GAP, _CAPTION = 256, 8, 44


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


def with_heat(image: Image.Image, heat: Image.Image) -> Image.Image:
    """From dark blue through red to yellow, over the image in grey."""
    colours = ImageOps.colorize(heat, black=(0, 0, 90), mid=(230, 30, 30), white=(255, 255, 60))
    return Image.blend(image.convert("L").convert("RGB"), colours, 0.55)


def captioned_row(panels: Sequence[tuple[Image.Image, str]]) -> Image.Image:
    """Each picture in a square, above up to two lines of text."""
    row = Image.new("RGB", (len(panels) * (_PANEL + _GAP) - _GAP, _PANEL + _CAPTION), "white")
    for number, (image, caption) in enumerate(panels):
        panel = Image.new("RGB", (_PANEL, row.height), "white")
        panel.paste(ImageOps.pad(image, (_PANEL, _PANEL), color="white"))
        font = ImageFont.load_default(14)
        ImageDraw.Draw(panel).text((2, _PANEL + 4), printable(caption), "black", font)
        row.paste(panel, (number * (_PANEL + _GAP), 0))
    return row


def thumbnail_file(image: Image.Image, side: int) -> tuple[str, bytes]:
    """Its format and its bytes. Tiny images keep every pixel."""
    image, file = image.copy(), io.BytesIO()
    image.thumbnail((side, side))
    kind = "png" if max(image.size) <= 64 else "jpeg"
    image.save(file, kind, quality=85)
    return kind, file.getvalue()


def as_data_uri(image: Image.Image, side: int = 224) -> str:
    """Small enough to lie inside a page."""
    kind, content = thumbnail_file(image, side)
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
