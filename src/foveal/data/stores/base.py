"""The interface to an indexed collection of images: files, archives, Parquet or arrays."""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.data import disk_cache
from foveal.data.config import Bands, Decoding
from foveal.data.images.decode import UnreadableImage, decode_image, read_raster
from foveal.data.images.raster import Raster
from foveal.data.packing import pack, unpack
from foveal.data.progress import with_progress
from foveal.data.stamps import are_settled, stamp_of
from foveal.data.threads import chunks, in_threads

Indices: TypeAlias = NDArray[np.int64]
Identities: TypeAlias = NDArray[np.uint64]
_Hashes: TypeAlias = Callable[[Indices], Iterator[bytes]]

_FORMAT = 1
_FILES_HASHED = 2000
_CHUNK = 64
_MOST_RETRIED = 16
_MANY_BYTES = 2**26
_LARGE_BYTES = 2**15
"""From this size, reading and hashing an image are mostly done without the GIL."""


class Origin(NamedTuple):
    """All that decides a store's bytes, short of reading them."""

    name: str
    stamps: Indices
    """Of the files."""
    places: Sequence[NDArray[Any]]
    """Arrays that say which images of those files are meant, and their names."""


class Images(ABC):
    @property
    def suits_workers(self) -> bool:
        """Whether loader processes would be a gain."""
        return True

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

    def prepare(self, start: float = 0) -> None:  # noqa: B027
        """Makes the images quick to read in any order. One process on each machine calls it.

        Machines that share a cache each `start` at another fraction of the work.
        """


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

    def hashes(self, indices: Indices) -> Iterator[bytes]:
        def hash_each(rows: slice) -> list[bytes]:
            return [*map(self.hash_of, indices[rows].tolist())]

        are_large = self.sizes[indices].sum() > len(indices) * _LARGE_BYTES
        found = in_threads(hash_each, chunks(len(indices), _CHUNK), always=bool(are_large))
        return chain.from_iterable(found)

    def origin(self) -> Origin | None:
        """With one, the hashes of a large store are kept between commands."""
        return None

    def identities(self) -> Identities:
        return self._identities

    def digest(self) -> bytes:
        """Hashes every name and size, but the bytes of only a sample, to stay quick."""
        return self._digest

    @cached_property
    def _identities(self) -> Identities:
        def find(hash_all: _Hashes) -> bytes:
            # Only files of equal size can be identical, so the others need not be read.
            _, group, counts = np.unique(self.sizes, return_inverse=True, return_counts=True)
            are_shared = counts[group] > 1
            hashes = hash_all(np.flatnonzero(are_shared))
            pairs = zip(self.sizes.tolist(), are_shared.tolist(), strict=True)
            marks = (b"%d " % size + (next(hashes) if shared else b"") for size, shared in pairs)
            return identities_of(marks, len(self)).tobytes()

        return np.frombuffer(self._kept("identities", find), np.uint64)

    @cached_property
    def _digest(self) -> bytes:
        def find(hash_all: _Hashes) -> bytes:
            digest, stride = hashlib.sha256(), max(1, -(-len(self) // _FILES_HASHED))
            hashes = hash_all(np.arange(0, len(self), stride))
            sizes = with_progress(self.sizes.tolist(), "fingerprinting", len(self))
            for index, size in enumerate(sizes):
                digest.update(f"{self.relative_name(index)!a} {size}".encode())
                if index % stride == 0:
                    digest.update(next(hashes))
            return digest.digest()

        return self._kept("digest", find)

    def _kept(self, what: str, find: Callable[[_Hashes], bytes]) -> bytes:
        began = time.time()
        if not self._is_worth_keeping() or (origin := self.origin()) is None:
            return find(self.hashes)
        state = hashlib.sha256()
        for part in (origin.stamps, *origin.places):
            state.update(np.ascontiguousarray(part).data)
        subject, stamp = f"{what} {origin.name} {len(self)}", f"{_FORMAT} {state.hexdigest()}"
        if known := disk_cache.recall(subject, stamp):
            answer, retried = unpack(known)
            # A refusal or a network's failure can end with no change to the file.
            if not any(self.hash_of(index) for index in retried):
                return bytes(answer)
        unread = list[int]()

        def noting_unread(indices: Indices) -> Iterator[bytes]:
            for index, own in zip(indices.tolist(), self.hashes(indices), strict=True):
                if not own:
                    unread.append(index)
                yield own

        found = find(noting_unread)
        if are_settled(origin.stamps, began):
            retried = unread[:: 1 + len(unread) // _MOST_RETRIED]
            disk_cache.remember(subject, stamp, pack((np.frombuffer(found, np.uint8), retried)))
        return found

    def _is_worth_keeping(self) -> bool:
        return len(self) >= disk_cache.MANY or self.sizes.sum() > _MANY_BYTES


class _WithDecoding(EncodedImages):
    """Any store's bytes, decoded in another way."""

    def __init__(self, store: EncodedImages, decoding: Decoding) -> None:
        self._store, self.decoding, self.knows_sizes = store, decoding, store.knows_sizes

    @property
    def suits_workers(self) -> bool:
        return self._store.suits_workers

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

    def prepare(self, start: float = 0) -> None:
        self._store.prepare(start)


def identities_of(marks: Iterable[bytes], count: int) -> Identities:
    digests = (hashlib.sha256(m).digest() for m in with_progress(marks, "hashing images", count))
    return np.fromiter((int.from_bytes(each[:8], "big") for each in digests), np.uint64, count)
