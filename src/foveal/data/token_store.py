"""A frozen backbone's features of each image: on disk for all processes, and some in memory.

An entry is named after the pixels that gave it, so any run or command that shows the backbone the
same pixels finds it. Losing one loses only time. Nothing is deleted but files with such names.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from foveal.data.disk_cache import cache_folder, write_atomically

KEY_BYTES = 16
MOST_BYTES = 32 * 2**30
_MEMORY_BYTES = 256 * 2**20
_ENTRY = re.compile(r"[0-9a-f]{32}\.tokens(-[0-9a-f]+\.partial)?")


class TokenStore:
    """`source` names all that decides the features besides the pixels. It is asked on first use,
    which is after a resumed run has loaded its weights."""

    def __init__(self, source: Callable[[], str], shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.entry_bytes = int(np.prod(shape)) * self.dtype.itemsize
        self.is_writable = True
        self._source = cache(lambda: f"{source()} {shape} {self.dtype}".encode())
        self._folder = _folder()
        self._in_memory: dict[bytes, NDArray[Any]] = {}

    def key(self, pixels: NDArray[np.uint8]) -> bytes:
        digest = hashlib.sha256(self._source() + str(pixels.shape).encode())
        digest.update(np.ascontiguousarray(pixels).data)
        return digest.digest()[:KEY_BYTES]

    def has(self, key: bytes) -> bool:
        """Also marks the entry as used, so that it is the last to be evicted."""
        try:
            os.utime(self._path(key))
        except OSError:
            return key in self._in_memory
        return True

    def get(self, key: bytes) -> NDArray[Any] | None:
        """None if the entry is missing or damaged."""
        if key in self._in_memory:
            return self._in_memory[key]
        try:
            content = np.fromfile(self._path(key), np.uint8)
        except OSError:
            return None
        if len(content) != self.entry_bytes + 8 or content[-8:].tobytes() != _checksum(
            content[:-8]
        ):
            return None
        return self._remember(key, content[:-8].view(self.dtype).reshape(self.shape))

    def put(self, key: bytes, features: NDArray[Any]) -> None:
        content = self._remember(key, np.array(features, self.dtype)).reshape(-1).view(np.uint8)
        if self.is_writable:
            with suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                write_atomically(self._path(key), [content.data, _checksum(content)])

    def _remember(self, key: bytes, features: NDArray[Any]) -> NDArray[Any]:
        # Every epoch reads every entry, so replacing one with another would gain nothing.
        if (len(self._in_memory) + 1) * self.entry_bytes <= _MEMORY_BYTES:
            self._in_memory[key] = features
        return features

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{key.hex()}.tokens"


def capacity() -> int:
    """The bytes that the store may take: half of the disk's free space, up to a limit."""
    return _capacity(sum(size for _, size, _ in _entries()))


def evict() -> None:
    """Delete the entries that have gone unused longest, until the rest are within the capacity."""
    entries = sorted(_entries(), reverse=True)
    used = sum(size for _, size, _ in entries)
    room = _capacity(used)
    while used > room:
        _, size, path = entries.pop()
        with suppress(OSError):
            Path(path).unlink()
        used -= size


def _capacity(used: int) -> int:
    try:
        place = next(path for path in _folder().absolute().parents if path.exists())
        return min(MOST_BYTES, (shutil.disk_usage(place).free + used) // 2)
    except OSError:
        return 0


def _entries() -> list[tuple[int, int, str]]:
    """Each one's last use, size and path."""
    found = []
    with suppress(OSError), os.scandir(_folder()) as files:
        for file in files:
            with suppress(OSError):  # Another run may be evicting too.
                if _ENTRY.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    found.append((file.stat().st_mtime_ns, file.stat().st_size, file.path))
    return found


def _folder() -> Path:
    return cache_folder() / "tokens"


def _checksum(content: NDArray[np.uint8]) -> bytes:
    """A plain sum: enough for what a power cut leaves, and ten times as fast as a CRC."""
    whole = len(content) // 8 * 8
    total = int(content[:whole].view(np.uint64).sum()) + int(content[whole:].sum()) + len(content)
    return (total % 2**64).to_bytes(8)
