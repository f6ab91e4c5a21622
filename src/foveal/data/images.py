"""The one image reader that training, evaluation and prediction share."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from foveal.errors import InputError, first_line

Pixels: TypeAlias = NDArray[np.uint8]
PathLike: TypeAlias = str | os.PathLike[str]

NEEDS_PLUGIN = (".heic", ".heif", ".jxl")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".gif", ".bmp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
    *NEEDS_PLUGIN,
)
# Pillow would also try EPS, a program that it hands to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImage(InputError):
    def __init__(self, path: PathLike, reason: str) -> None:
        super().__init__(path, reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.args[0]} cannot be read: {self.reason}"


def read_image(path: PathLike) -> Pixels:
    """The image as training sees it: upright uint8 RGB of shape (height, width, 3)."""
    return np.array(open_image(path))


def open_image(path: PathLike) -> Image.Image:
    with opening(path) as image:
        image.load()
        orientation = _orientation(image)
        rgb = _as_rgb(image)
        rgb.info = {"orientation": orientation}
        return upright(rgb, rgb)


def upright(stored: Image.Image, photo: Image.Image) -> Image.Image:
    """Turn a picture as `open_image` turned this photo."""
    turn = _TURNS.get(photo.info.get("orientation", 1))
    return stored if turn is None else stored.transpose(turn)


class Header(NamedTuple):
    size: tuple[int, int]
    stored_size: tuple[int, int]
    """Before it is turned upright."""


def read_header(path: PathLike) -> Header:
    with opening(path) as image:
        is_sideways = _orientation(image) in range(5, 9)
        return Header(image.size[::-1] if is_sideways else image.size, image.size)


@contextmanager
def opening(path: PathLike) -> Iterator[Image.Image]:
    """Whatever goes wrong with the file, then or within, is raised as UnreadableImage."""
    Image.init()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About damaged metadata, once an epoch for each file.
            with Image.open(path, formats=[f for f in _FORMATS if f in Image.OPEN]) as image:
                yield image
    except UnidentifiedImageError as error:
        if os.fspath(path).lower().endswith(NEEDS_PLUGIN):
            raise UnreadableImage(path, "this format needs a plug-in; save it as JPEG") from error
        raise UnreadableImage(path, "it is empty or not an image") from error
    except Exception as error:  # Pillow's decoders raise nearly every kind.
        reason = getattr(error, "strerror", None) or first_line(error)
        raise UnreadableImage(path, reason) from error


def _orientation(image: Image.Image) -> int:
    """Pillow turns a TIFF by itself."""
    return 1 if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation, 1)


def as_image(pixels: Pixels) -> Image.Image:
    """In RGB, from an array with one channel or three."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).convert("RGB")


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values at 255.
        scaled = np.asarray(image).clip(0, 65535) / 257
        image = Image.fromarray(scaled.round().astype(np.uint8))
    elif image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        scaled = values * 255 if values.max() <= 1 else values
        image = Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
