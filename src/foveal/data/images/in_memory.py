"""Turns images that a program holds into the bytes of files, so that one decoder reads them all."""

import io
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from foveal.data.images.decode import UnreadableImage, as_rgb, blaming, orientation_of, turned
from foveal.data.limits import IMAGE_BYTES, too_large
from foveal.errors import InputError

Held: TypeAlias = bytes | NDArray[Any] | UnreadableImage
"""A file's bytes, pixels of shape (height, width, channels), or why there are neither."""

KINDS = "PIL images, arrays, tensors, bytes or binary files"
_CHANNELS = (1, 3, 4)
_MOST_BANDS = 16
_READ_FROM_BYTES = ("JPEG", "MPO", "PNG", "TIFF")
"""Formats whose bytes hold more than Pillow's pixels: a reduced decoding, 16 bits, or bands."""
_OVERSHOOT = 0.25
"""Bicubic resizing leaves floats a little outside 0..1. Normalised ones lie far outside."""


def is_in_memory(value: object) -> bool:
    """Whether it is an image, or an array or a tensor of several."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OUS"
    if isinstance(value, Mapping):  # As Hugging Face data sets hold an image that is not decoded.
        return isinstance(value.get("bytes"), bytes)
    is_file = callable(getattr(value, "read", None))
    kinds = bytes | bytearray | memoryview | Image.Image
    return isinstance(value, kinds) or is_file or _is_tensor(value)


def hold(value: Any, is_mask: bool = False) -> Iterator[Held]:
    """Yields each image in a value for which `is_in_memory` holds. It may share its memory.

    In a mask, floats that are all whole are class numbers.
    """
    if isinstance(value, np.ndarray) or _is_tensor(value):
        yield from _as_batch(value, is_mask)
        return
    try:
        if isinstance(value, Image.Image):
            yield _of_picture(value)
        elif isinstance(value, bytes | bytearray | memoryview | Mapping):
            yield _within_limit(bytes(value["bytes"] if isinstance(value, Mapping) else value))
        else:
            yield _read(value)
    except UnreadableImage as error:
        yield error


def content_of(held: Held, name: str, compress: bool = False) -> bytes:
    """The bytes of a file that holds the image without loss. Raises UnreadableImage."""
    if isinstance(held, UnreadableImage):
        raise UnreadableImage(name, held.reason)
    if isinstance(held, bytes):
        return held
    with blaming(name):
        pixels = held[..., 0] if held.shape[2] == 1 else held
        return encode(Image.fromarray(pixels), compress)


def encode(image: Image.Image, compress: bool) -> bytes:
    """Keeps a mask's palette and values of more than 8 bits."""
    file = io.BytesIO()
    if image.mode.startswith(("I", "F")):
        image.save(file, "TIFF", compression="tiff_adobe_deflate" if compress else "raw")
    elif image.mode in ("RGB", "L") and not (compress or image.has_transparency_data):
        image.save(file, "PPM")
    else:
        is_stored = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
        (image if is_stored else as_rgb(image)).save(file, "PNG", compress_level=int(compress))
    return file.getvalue()


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _within_limit(content: bytes) -> bytes:
    if len(content) > IMAGE_BYTES:
        raise UnreadableImage("", too_large(len(content), IMAGE_BYTES))
    return content


def _read(file: Any) -> bytes:
    """From the start, as Pillow does, so that a buffer can be given right after it was written."""
    if isinstance(file, io.TextIOBase):
        raise InputError("A file is open as text. Open an image with mode 'rb'.")
    with blaming(""):
        with suppress(AttributeError, io.UnsupportedOperation):
            file.seek(0)
        return _within_limit(bytes(file.read()))


def _of_picture(image: Image.Image) -> Held:
    if isinstance(image, ImageFile.ImageFile) and image.tile:
        if image.fp is None:
            raise UnreadableImage("", "its file was closed before Pillow had read it")
        is_untouched = image.tell() == 0 and not image.decoderconfig
        if is_untouched and image.format in _READ_FROM_BYTES:
            return _read(image.fp)
    with blaming(""):
        image.load()
        upright = turned(image, orientation_of(image)).copy()
        upright.info = {k: v for k, v in image.info.items() if k == "transparency"}
        if upright.mode in ("RGB", "L", "RGBA") and not upright.info:
            return np.atleast_3d(np.asarray(upright))
        if upright.mode in ("La", "RGBa"):
            upright = upright.convert(upright.mode.upper())
        return encode(upright, compress=upright.mode in ("1", "P"))


def _as_batch(value: Any, is_mask: bool) -> NDArray[Any]:
    """Of shape (count, height, width, channels), and of a type that Pillow takes."""
    is_tensor = _is_tensor(value)
    what = f"{'A tensor' if is_tensor else 'An array'} of shape {tuple(value.shape)}"
    if is_tensor:
        if value.is_meta or value.is_sparse or value.is_quantized:
            raise InputError(f"{what} holds no plain values.")
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    batch = _channels_last(np.asarray(value), is_tensor, what)
    if 0 in batch.shape[1:]:
        raise InputError(f"{what} has no pixels.")
    if is_mask and batch.dtype.kind == "f" and not (batch % 1).any():
        batch = batch.astype(np.int64)
    return batch if batch.dtype == np.uint8 or not len(batch) else _as_pixels(batch, what)


def _channels_last(values: NDArray[Any], is_tensor: bool, what: str) -> NDArray[Any]:
    """Arrays are taken to have their channels last and tensors first, where both would fit."""
    if values.ndim == 2:
        return values[None, ..., None]
    if values.ndim in (3, 4):
        batch = values if values.ndim == 4 else values[None]
        are_first, are_last = batch.shape[1] in _CHANNELS, batch.shape[3] in _CHANNELS
        if are_last and not (are_first and is_tensor):
            return batch
        if are_first and (is_tensor or values.ndim == 4 or len(values) == 1):
            return np.moveaxis(batch, 1, 3)
        if are_first:
            raise InputError(
                f"{what} could be {len(values)} grey images, or one with its channels first. "
                "Give list(array) or array.transpose(1, 2, 0)."
            )
        if values.ndim == 3:
            _require_grey_images(values, is_tensor, what)
            return values[..., None]
    usual = "(channels, height, width)" if is_tensor else "(height, width, channels)"
    raise InputError(
        f"{what} is not an image. Give (height, width), {usual} with 1, 3 or 4 channels, or a "
        "batch of those."
    )


def _require_grey_images(values: NDArray[Any], is_tensor: bool, what: str) -> None:
    """Refuses three axes that may be one image's, whose bands or rows would each get an answer.

    No tensor passes, because a last batch of three grey images would be taken for one in colour.
    """
    count, height, width = values.shape
    if is_tensor or width <= min(_MOST_BANDS, height // 2):
        bands, batch = (count, "tensor[:, None]") if is_tensor else (width, "array[..., None]")
        raise InputError(
            f"{what} could be {count} grey images, or one with {bands} channels. For grey images "
            f"give {batch}. For an image of other than 1, 3 or 4 channels, give its file or bytes."
        )


def _as_pixels(batch: NDArray[Any], what: str) -> NDArray[Any]:
    kind = batch.dtype.kind
    if kind not in "biuf":
        raise InputError(f"{what} holds {batch.dtype}. Give uint8, or floats from 0 to 1.")
    low, high = float(batch.min()), float(batch.max())
    if kind in "bf":
        if not -_OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:
            raise InputError(
                f"{what} holds floats from {low:.3g} to {high:.3g}, but floats must lie between "
                "0 and 1. Give uint8 for 0 to 255, and don't normalise: the model does that."
            )
        return np.asarray((batch.astype(np.float32).clip(0, 1) * 255).round(), np.uint8)
    # Integers of 16 bits are a sensor's. Wider ones are also what NumPy makes of any list.
    if batch.dtype.itemsize != 2 and low >= 0 and high <= 255:
        return batch.astype(np.uint8)
    if batch.shape[3] == 1 and max(-low, high) < 2**31:
        return batch.astype(np.uint16 if batch.dtype.str[1:] == "u2" else np.int32, copy=False)
    raise InputError(
        f"{what} holds {batch.dtype} from {low:.0f} to {high:.0f}. Give colour images as uint8, "
        "or for more than 8 bits their files or bytes."
    )
