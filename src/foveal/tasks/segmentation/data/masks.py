"""An image's mask as it is stored, before its values are given classes."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from foveal.data.images.codes import COLOURED, Codes, codes_of
from foveal.data.images.decode import UnreadableImage, opening, read_file
from foveal.data.stamps import stamp_of
from foveal.data.stores.base import Indices


class Stored(NamedTuple):
    """A decoded mask. Masks are mostly long runs, so only each run's key is ever looked up."""

    keys: NDArray[Any]
    """Of shape (height, width): codes, palette indices, or as uint32 the bytes of RGBX."""
    palette: Codes | None = None
    is_lossy: bool = False

    def runs(self) -> tuple[Indices, NDArray[Any], Indices]:
        """Each run's start in the flattened mask, its key and its length."""
        flat = self.keys.ravel()
        starts = np.flatnonzero(np.r_[True, flat[1:] != flat[:-1]])
        return starts, flat[starts], np.diff(starts, append=flat.size)

    def codes(self, keys: NDArray[Any], by_index: bool) -> Codes:
        if self.keys.dtype == np.uint32:
            return codes_of(keys[:, None].view(np.uint8)[:, :3])
        return keys.astype(np.int64) if by_index or self.palette is None else self.palette[keys]


class Mask(ABC):
    @abstractmethod
    def open(self, size: tuple[int, int]) -> Stored:
        """Decodes it, or raises UnreadableImage. Outlines are drawn at the image's `size`."""

    @abstractmethod
    def stamp(self) -> object:
        """Something quick to get, whose text changes whenever the mask does."""

    @abstractmethod
    def digest(self) -> bytes:
        """Changes with the mask, but not with its location."""

    @abstractmethod
    def __str__(self) -> str:
        """The file to name in a message."""


@dataclass(frozen=True, slots=True)
class MaskFiles(Mask):
    """One image file, or the union of several."""

    paths: tuple[str, ...]

    def open(self, size: tuple[int, int]) -> Stored:
        layers = [read_mask(path) for path in self.paths]
        if len(layers) == 1:
            return layers[0]
        for path, layer in zip(self.paths, layers, strict=True):
            if layer.keys.shape != layers[0].keys.shape:
                raise UnreadableImage(path, f"its size is not that of {self}")
        is_lossy = any(layer.is_lossy for layer in layers)
        return Stored(reduce(np.maximum, map(_as_codes, layers)), is_lossy=is_lossy)

    def stamp(self) -> object:
        return [(path, stamp_of(path)) for path in self.paths]

    def digest(self) -> bytes:
        return b"".join(hashlib.sha256(read_file(path)).digest() for path in self.paths)

    def __str__(self) -> str:
        return self.paths[0]


def read_mask(path: str) -> Stored:
    with opening(path, read_file(path)) as image:
        is_lossy = image.format in ("JPEG", "MPO")
        ImageOps.exif_transpose(image, in_place=True)
        return _stored(image)._replace(is_lossy=is_lossy)


def _stored(image: Image.Image) -> Stored:
    """Alpha is dropped, as it is no label."""
    if image.mode in ("P", "PA"):
        listed = np.array(image.getpalette() or (), np.uint8).reshape(-1, 3)
        palette = np.r_[codes_of(listed), np.arange(len(listed), 256)]
        return Stored(np.asarray(image.getchannel(0)), palette)
    if image.mode in ("1", "L", "LA"):
        return Stored(np.asarray(image.convert("L")))
    if len(image.getbands()) > 1:
        packed = image.convert("RGB").tobytes("raw", "RGBX")
        return Stored(np.frombuffer(packed, np.uint32).reshape(image.height, image.width))
    values = np.asarray(image)
    if not ((values % 1 == 0) & (values > -COLOURED) & (values < COLOURED)).all():
        raise ValueError("it holds fractions or huge numbers, which are no class numbers")
    return Stored(values.astype(np.int32))


def _as_codes(stored: Stored) -> NDArray[np.int32]:
    _, keys, lengths = stored.runs()
    codes = stored.codes(keys, by_index=False).astype(np.int32)
    return np.repeat(codes, lengths).reshape(stored.keys.shape)
