"""Decoded images on disk, shared by all processes. With or without it, no pixel differs."""

import hashlib
import os
import shutil
import struct
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
import simplejpeg

from foveal.data.disk_cache import cache_folder
from foveal.data.images import Pixels
from foveal.data.photos import REDUCTIONS, Photo, open_photo
from foveal.data.stores.base import EncodedImages

_BLOCK = 4096
_HEADER = struct.Struct("<16s5qQ")


class _Header(NamedTuple):
    stamp: bytes
    """Of the file that the image came from."""
    width: int
    height: int
    most_reduction: int
    rows: int
    columns: int
    checksum: int


class PhotoCache:
    """Once full it keeps what it has: every epoch reads every image, so evicting would never pay.

    Space is claimed by appending a byte for each block to a ledger, which needs no lock. An entry
    appears by renaming, so a kill at any moment loses only the space that it had claimed.
    """

    def __init__(self, data: str, gigabytes: float) -> None:
        self._root = cache_folder() / "images"
        self._folder = self._root / _digest(data).hex()
        self._blocks = int(gigabytes * 2**30) // _BLOCK

    def make_room(self) -> None:
        """Before a run: drop other data sets' images if they take half the space, and recount."""
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            for scrap in self._folder.glob("*.partial"):
                scrap.unlink()
            used = {
                folder: _blocks_in(folder) for folder in self._root.iterdir() if folder.is_dir()
            }
            own = used.pop(self._folder)
            if sum(used.values()) > min(self._blocks // 2, self._blocks - own):
                for folder in used:
                    shutil.rmtree(folder, ignore_errors=True)
                used = {}
            if own > self._blocks:
                shutil.rmtree(self._folder)
                self._folder.mkdir()
                own = 0
            with (self._root / "ledger").open("wb") as ledger:
                ledger.truncate(own + sum(used.values()))

    def open(self, images: EncodedImages, index: int) -> Photo:
        return _CachedPhoto(self, images, index)

    def path(self, key: str, reduction: int) -> str:
        return f"{self._folder}/{key}-{reduction}"

    def store(self, path: str, header: _Header, pixels: Pixels) -> None:
        with suppress(OSError):
            self._folder.mkdir(exist_ok=True)  # A run on other data may have cleared it.
            blocks = -(-(_HEADER.size + pixels.nbytes) // _BLOCK)
            with (self._root / "ledger").open("ab", buffering=0) as ledger:
                if ledger.tell() + blocks > self._blocks:
                    return
                ledger.write(bytes(blocks))
                if ledger.tell() > self._blocks:  # Another process claimed it first.
                    return
            scratch = Path(f"{path}-{os.getpid()}.partial")
            with scratch.open("wb") as file:
                file.writelines([_HEADER.pack(*header), pixels.data])
            scratch.replace(path)


class _CachedPhoto(Photo):
    def __init__(self, cache: PhotoCache, images: EncodedImages, index: int) -> None:
        self._cache, self._images, self._index = cache, images, index
        self._key = _digest(images.name(index)).hex()
        self._stamp = _digest(f"{simplejpeg.__version__} {PIL.__version__} {images.stamp(index)}")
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
        facts = (*self.size, self.most_reduction, pixels.shape[0], pixels.shape[1])
        header = _Header(self._stamp, *facts, _checksum(facts, pixels))
        self._cache.store(self._cache.path(self._key, reduction), header, pixels)
        return pixels

    @cached_property
    def _original(self) -> Photo:
        return open_photo(self._images, self._index)

    def _read(self, reduction: int) -> tuple[_Header, Pixels] | None:
        try:
            content = np.fromfile(self._cache.path(self._key, reduction), np.uint8)
            header = _Header(*_HEADER.unpack_from(content.data))
            pixels = content[_HEADER.size :].reshape(header.rows, header.columns, 3)
        except (OSError, ValueError, struct.error):
            return None
        is_sound = header.stamp == self._stamp and header.checksum == _checksum(header[1:6], pixels)
        return (header, pixels) if is_sound else None


def _checksum(facts: tuple[int, ...], pixels: Pixels) -> int:
    """A plain sum: enough for what a power cut leaves, and ten times as fast as a CRC."""
    flat = pixels.reshape(-1)
    whole = len(flat) // 8 * 8
    return (sum(facts) + int(flat[:whole].view(np.uint64).sum()) + int(flat[whole:].sum())) % 2**64


def _blocks_in(folder: Path) -> int:
    return sum(-(-entry.stat().st_size // _BLOCK) for entry in os.scandir(folder))


def _digest(text: str) -> bytes:
    return hashlib.blake2b(os.fsencode(text), digest_size=16).digest()
