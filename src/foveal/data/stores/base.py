"""The interface to an indexed collection of images: files, archives, Parquet or arrays."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.data.config import Bands, Decoding
from foveal.data.images.decode import UnreadableImage, decode_image, read_raster
from foveal.data.images.raster import Raster
from foveal.data.progress import with_progress

Indices: TypeAlias = NDArray[np.int64]
Identities: TypeAlias = NDArray[np.uint64]

_FILES_HASHED = 2000


class Images(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def open(self, index: int) -> Image.Image:
        """Decodes the image to upright RGB, or raises UnreadableImage."""

    @abstractmethod
    def name(self, index: int) -> str:
        """Returns the image's name, for messages and predictions."""

    @abstractmethod
    def take(self, indices: Indices) -> Self: ...

    @abstractmethod
    def identities(self) -> Identities:
        """Returns a 64-bit hash for each image, equal for identical images wherever they are."""

    @abstractmethod
    def digest(self) -> bytes:
        """Returns a hash that changes with the images and their order, but not their location."""

    def raster(self, index: int, bands: Bands | None) -> Raster | None:
        """Returns the image's stored values, or None if it is an ordinary 8-bit picture."""
        return None

    def with_decoding(self, decoding: Decoding) -> "Images":
        """Returns the same images, opened with this pixel range and these bands."""
        return self


class EncodedImages(Images):
    """Images stored as encoded bytes, such as JPEG or PNG."""

    knows_sizes = True
    """Whether `sizes` can be had without reading the images."""
    decoding = Decoding()

    @abstractmethod
    def content(self, index: int) -> bytes:
        """Returns the encoded bytes, or raises UnreadableImage."""

    @property
    @abstractmethod
    def sizes(self) -> Indices:
        """In bytes; 0 for one that is missing."""

    @abstractmethod
    def relative_name(self, index: int) -> str:
        """The part of its name that stays when the data moves."""

    @abstractmethod
    def file(self, index: int) -> str:
        """The file that holds it."""

    def stamp(self, index: int) -> tuple[int, int, int]:
        return stamp_of(self.file(index))

    def open(self, index: int) -> Image.Image:
        return decode_image(self.content(index), self.name(index), self.decoding)

    def raster(self, index: int, bands: Bands | None) -> Raster | None:
        return read_raster(self.content(index), self.name(index), bands)

    def with_decoding(self, decoding: Decoding) -> "EncodedImages":
        return self if decoding == self.decoding else _WithDecoding(self, decoding)

    def hash_of(self, index: int) -> bytes:
        try:
            return hashlib.sha256(self.content(index)).digest()
        except UnreadableImage:
            return b""  # It is reported when it is loaded.

    def identities(self) -> Identities:
        # Only files of equal size can be identical, so the others need not be read.
        _, group, counts = np.unique(self.sizes, return_inverse=True, return_counts=True)
        marks = (
            b"%d " % size + (self.hash_of(index) if is_shared else b"")
            for index, (size, is_shared) in enumerate(
                zip(self.sizes, counts[group] > 1, strict=True)
            )
        )
        return identities_of(marks, len(self))

    def digest(self) -> bytes:
        """Hashes every name and size, but the bytes of only a sample, to stay quick."""
        digest = hashlib.sha256()
        stride = -(-len(self) // _FILES_HASHED)
        for index, size in enumerate(with_progress(self.sizes, "fingerprinting", len(self))):
            digest.update(f"{self.relative_name(index)!a} {size}".encode())
            if index % stride == 0:
                digest.update(self.hash_of(index))
        return digest.digest()


class _WithDecoding(EncodedImages):
    """Any store's bytes, decoded in another way."""

    def __init__(self, store: EncodedImages, decoding: Decoding) -> None:
        self._store, self.decoding, self.knows_sizes = store, decoding, store.knows_sizes

    def __len__(self) -> int:
        return len(self._store)

    def name(self, index: int) -> str:
        return self._store.name(index)

    def relative_name(self, index: int) -> str:
        return self._store.relative_name(index)

    def file(self, index: int) -> str:
        return self._store.file(index)

    def content(self, index: int) -> bytes:
        return self._store.content(index)

    @property
    def sizes(self) -> Indices:
        return self._store.sizes

    def take(self, indices: Indices) -> Self:
        return type(self)(self._store.take(indices), self.decoding)

    def identities(self) -> Identities:
        return self._store.identities()

    def digest(self) -> bytes:
        return self._store.digest()


def identities_of(marks: Iterable[bytes], count: int) -> Identities:
    digests = (hashlib.sha256(m).digest() for m in with_progress(marks, "hashing images", count))
    return np.fromiter((int.from_bytes(each[:8], "big") for each in digests), np.uint64, count)


def stamp_of(path: str) -> tuple[int, int, int]:
    """Returns size, mtime and ctime. Tools that copy files can restore mtime, but not ctime."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return 0, 0, 0
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
