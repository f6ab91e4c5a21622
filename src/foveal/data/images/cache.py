"""Decoded images on disk, shared by all processes. With or without it, no pixel differs."""

import struct
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
import simplejpeg

from foveal.data.disk_cache import write_atomically
from foveal.data.images.cache_space import CacheSpace, digest
from foveal.data.images.decode import Pixels
from foveal.data.images.lazy import REDUCTIONS, LazyImage, open_lazily
from foveal.data.stores.base import EncodedImages

_HEADER = struct.Struct("<16s5qQ")


class _Header(NamedTuple):
    stamp: bytes
    """A digest of the source file's size and times, and of the decoders' versions."""
    width: int
    height: int
    most_reduction: int
    rows: int
    columns: int
    checksum: int


class ImageCache:
    """Keeps a file for each decoded image. A failure to write one costs only time."""

    def __init__(self, data: str, gigabytes: float) -> None:
        self._space = CacheSpace(data, gigabytes)

    def make_room(self) -> None:
        """Prepares the cache for a run. One process on each machine must call it."""
        with suppress(OSError):
            self._space.make_room()

    def open(self, images: EncodedImages, index: int) -> LazyImage:
        return _CachedImage(self, images, index)

    def path(self, key: str, reduction: int) -> str:
        return f"{self._space.folder}/{key}-{reduction}"

    def store(self, path: str, header: _Header, pixels: Pixels) -> None:
        with suppress(OSError):
            self._space.folder.mkdir(exist_ok=True)  # A run on other data may have cleared it.
            if self._space.claim(_HEADER.size + pixels.nbytes):
                write_atomically(Path(path), [_HEADER.pack(*header), pixels.data])


class _CachedImage(LazyImage):
    def __init__(self, cache: ImageCache, images: EncodedImages, index: int) -> None:
        self._cache, self._images, self._index = cache, images, index
        decoding = f" {images.decoding}" if images.decoding.has_decoding else ""
        self._key = digest(images.name(index) + decoding).hex()
        self._stamp = digest(f"{simplejpeg.__version__} {PIL.__version__} {images.stamp(index)}")
        self._entries = next(({r: e} for r in REDUCTIONS if (e := self._read(r))), {})
        if self._entries:
            ((header, _),) = self._entries.values()
            self.size, self.most_reduction = (header.width, header.height), header.most_reduction
        else:
            self.size, self.most_reduction = self._original.size, self._original.most_reduction

    def pixels(self, reduction: int) -> Pixels:
        if entry := self._entries.get(reduction) or self._read(reduction):
            return entry[1]
        pixels = np.ascontiguousarray(self._original.pixels(reduction))
        sizes = (*self.size, self.most_reduction, pixels.shape[0], pixels.shape[1])
        header = _Header(self._stamp, *sizes, _checksum(sizes, pixels))
        self._cache.store(self._cache.path(self._key, reduction), header, pixels)
        return pixels

    @cached_property
    def _original(self) -> LazyImage:
        return open_lazily(self._images, self._index)

    def _read(self, reduction: int) -> tuple[_Header, Pixels] | None:
        try:
            content = np.fromfile(self._cache.path(self._key, reduction), np.uint8)
            header = _Header(*_HEADER.unpack_from(content.data))
            pixels = content[_HEADER.size :].reshape(header.rows, header.columns, 3)
        except (OSError, ValueError, struct.error):
            return None
        is_sound = header.stamp == self._stamp and header.checksum == _checksum(header[1:6], pixels)
        return (header, pixels) if is_sound else None


def _checksum(sizes: tuple[int, ...], pixels: Pixels) -> int:
    """A plain sum: enough for what a power cut leaves, and ten times as fast as a CRC."""
    flat = pixels.reshape(-1)
    whole = len(flat) // 8 * 8
    return (sum(sizes) + int(flat[:whole].view(np.uint64).sum()) + int(flat[whole:].sum())) % 2**64
