"""The one image reader that training, evaluation and prediction share."""

import io
import os
import stat
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from foveal.data.config import Bands, Decoding
from foveal.data.images.dicom import DICOM_SUFFIXES, is_dicom, read_dicom
from foveal.data.images.full_depth import is_deep, stored_values
from foveal.data.images.raster import Raster, require_within_limits, too_many_pixels
from foveal.data.images.tiff import TiffHeader, read_tiff
from foveal.data.limits import IMAGE_BYTES, PIXELS, too_large
from foveal.errors import InputError, as_path, first_line

Pixels: TypeAlias = NDArray[np.uint8]
PathLike: TypeAlias = str | os.PathLike[str]

_HEIF = (".heic", ".heif")
UNSUPPORTED = (".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".psd", ".exr", ".svg")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".gif", ".bmp"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
    *_HEIF,
    *DICOM_SUFFIXES,
)
# Pillow would also try EPS, a program that it hands to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF")
SIDEWAYS = (5, 6, 7, 8)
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


class UnknownFormat(UnreadableImage):
    """Pillow does not recognise it."""


def read_image(
    path: PathLike,
    *,
    pixel_range: tuple[float, float] | None = None,
    bands: Sequence[int] | None = None,
) -> Pixels:
    """Reads an image as training does: EXIF-rotated uint8 RGB of shape (height, width, 3).

    For an image of more than 8 bits or three bands, give the model's `pixel_range` and `bands`.
    """
    path = as_path("path", path, "the path of an image file")
    decoding = Decoding.parse({"pixel_range": pixel_range, "bands": bands})
    return np.array(decode_image(read_file(path), path, decoding))


def read_file(path: PathLike) -> bytes:
    try:
        status = os.stat(path)  # noqa: PTH116
        if status.st_size > IMAGE_BYTES:
            raise UnreadableImage(path, too_large(status.st_size, IMAGE_BYTES))
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableImage(path, "it is not a file")
        return Path(path).read_bytes()
    except OSError as error:
        raise UnreadableImage(path, error.strerror or first_line(error)) from error


def decode_image(content: bytes, name: PathLike, decoding: Decoding | None = None) -> Image.Image:
    decoding = decoding or Decoding()
    if not decoding.has_decoding:
        with suppress(UnknownFormat):
            return _decode_picture(content, name)
    raster = read_raster(content, name, decoding.bands)
    if raster is None:
        return _decode_picture(content, name)
    with blaming(name):
        return _made_upright(as_image(raster.pixels(decoding.pixel_range)), raster.orientation)


def read_raster(content: bytes, name: PathLike, bands: Bands | None) -> Raster | None:
    """Decodes the stored values. Of an ordinary 8-bit picture it reads only the header: None."""
    with blaming(name), ExitStack() as stack:
        if is_dicom(content):
            return read_dicom(content)
        header = TiffHeader.read(content)
        try:
            image = stack.enter_context(opening(name, content))
        except UnknownFormat:
            if header is not None:
                return read_tiff(content, header, bands, None)
            if os.fspath(name).lower().endswith(DICOM_SUFFIXES):  # Old ones have no signature.
                return read_dicom(content)
            raise
        if header is not None:
            return None if header.is_ordinary(bands) else read_tiff(content, header, bands, image)
        return _deep_picture(image, content) if is_deep(image) else None


def upright(stored: Image.Image, decoded: Image.Image) -> Image.Image:
    """Applies to `stored` the EXIF rotation that `decode_image` applied to `decoded`."""
    return turned(stored, decoded.info.get("orientation", 1))


def turned(stored: Image.Image, orientation: int) -> Image.Image:
    """Applies an EXIF orientation."""
    turn = _TURNS.get(orientation)
    return stored if turn is None else stored.transpose(turn)


class Header(NamedTuple):
    size: tuple[int, int]
    stored_size: tuple[int, int]
    """Before EXIF rotation."""


def read_header(path: PathLike) -> Header:
    with opening(path) as image:
        is_sideways = orientation_of(image) in SIDEWAYS
        return Header(image.size[::-1] if is_sideways else image.size, image.size)


@contextmanager
def opening(path: PathLike, content: bytes | None = None) -> Iterator[Image.Image]:
    """Opens an image with Pillow. Any error, also in the `with` block, becomes UnreadableImage."""
    file = path if content is None else io.BytesIO(content)
    with blaming(path, content or b""), Image.open(file, formats=_formats()) as image:
        require_within_limits(image.width * image.height)
        yield image


@contextmanager
def blaming(path: PathLike, content: bytes = b"") -> Iterator[None]:
    try:
        # Warnings are about damaged metadata, and would come once an epoch for each file.
        with warnings.catch_warnings(action="ignore"):
            yield
    except UnreadableImage:
        raise
    except UnidentifiedImageError as error:
        raise UnknownFormat(path, _why_unknown(os.fspath(path), content)) from error
    except Image.DecompressionBombError as error:
        raise UnreadableImage(path, too_many_pixels()) from error
    except Exception as error:  # Decoders raise nearly every kind.
        reason = getattr(error, "strerror", None) or first_line(error)
        raise UnreadableImage(path, reason) from error


@cache
def _formats() -> list[str]:
    # Pillow refuses twice this number, and by default a phone's 200 megapixels.
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, PIXELS // 2)
    with suppress(ImportError):
        import_module("pillow_heif").register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _why_unknown(name: str, content: bytes) -> str:
    is_heif = name.lower().endswith(_HEIF) or content[4:12] in (b"ftypheic", b"ftypheix")
    if is_heif and "HEIF" not in _formats():
        return "HEIC needs a plug-in: pip install pillow-heif, or save it as JPEG"
    return "it is empty or not an image"


def orientation_of(image: Image.Image) -> int:
    """Returns the EXIF orientation still to apply. Pillow rotates a TIFF by itself."""
    return 1 if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation, 1)


def as_image(pixels: Pixels) -> Image.Image:
    """Converts an array with one channel or three to an RGB image."""
    if pixels.shape[-1] == 1:
        return Image.fromarray(pixels[..., 0]).convert("RGB")
    return Image.fromarray(pixels)


def _decode_picture(content: bytes, name: PathLike) -> Image.Image:
    with opening(name, content) as image:
        image.load()
        orientation = orientation_of(image)
        return _made_upright(as_rgb(image), orientation)


def _deep_picture(image: Image.Image, content: bytes) -> Raster:
    values, alpha = stored_values(image, content), None
    if values.shape[2] == 4:
        values, alpha = values[..., :3], values[..., 3:]
    elif (hidden := image.info.get("transparency")) is not None:
        alpha = (values != hidden).any(2, keepdims=True) * np.uint8(255)
    return Raster(values, alpha=alpha, orientation=orientation_of(image))


def _made_upright(rgb: Image.Image, orientation: int) -> Image.Image:
    rgb.info = {"orientation": orientation}
    return upright(rgb, rgb)


def as_rgb(image: Image.Image) -> Image.Image:
    """Models that store no pixel range were trained on this scaling, so it must not change."""
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit values at 255.
        image = _rescaled(np.asarray(image), (65535,))
    elif image.mode == "F":
        image = _rescaled(np.nan_to_num(np.asarray(image), posinf=0, neginf=0), (1, 255, 65535))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _rescaled(values: NDArray[Any], whites: tuple[int, ...]) -> Image.Image:
    """Scales to uint8 from the first range 0..white that nearly holds the values, else min..max."""
    low, high = float(values.min()), float(values.max())
    usual = ((0.0, float(white)) for white in whites if low > -0.1 and high <= 1.1 * white)
    low, high = next(usual, (low, high))
    scaled = (values.astype(np.float64) - low) * (255 / (high - low or 1))
    return Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))
