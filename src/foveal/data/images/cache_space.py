"""The disk space of the image cache: how much it may take, and which files are its own.

The cache's folder may hold a user's files too. So nothing is deleted but regular files that are
named after two 128-bit digests, `<data set>/<image>-<reduction>`, and folders that those emptied.
"""

import hashlib
import logging
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from foveal.data.disk_cache import cache_folder, spare_bytes, write_atomically

log = logging.getLogger(__name__)

_BLOCK = 4096
_BLOCKS_PER_GIB = 2**30 // _BLOCK
_DATA_SET = re.compile(r"[0-9a-f]{32}")
_ENTRY = re.compile(r"[0-9a-f]{32}-[1248](-[0-9a-f]+\.partial)?")


class CacheSpace:
    """Shares a limit among all processes, and leaves the disk a reserve for checkpoints.

    Space is claimed by appending a byte for each block to a ledger, which needs no lock. Once
    full, the cache keeps what it has: every epoch reads every image, so evicting would never pay.
    """

    def __init__(self, data: str, gigabytes: float) -> None:
        self._root = cache_folder() / "images"
        self._ledger = self._root / "foveal-ledger"
        self._limit = gigabytes * _BLOCKS_PER_GIB
        self.folder = self._root / digest(data).hex()

    def make_room(self) -> None:
        """Drops other data sets if they take half the space, trims this one, and recounts."""
        self.folder.mkdir(parents=True, exist_ok=True)
        own = _entries(self.folder)
        for name in [name for name in own if name.endswith(".partial")]:
            (self.folder / name).unlink(missing_ok=True)
            del own[name]
        others = {folder: _entries(folder) for folder in self._other_folders()}
        own_blocks, other_blocks = sum(own.values()), sum(sum(e.values()) for e in others.values())
        room = self._room(own_blocks + other_blocks)
        if other_blocks > min(room / 2, room - own_blocks):
            for folder, entries in others.items():
                _clear(folder, entries)
            other_blocks = 0
        while own_blocks > room:
            name, blocks = own.popitem()
            (self.folder / name).unlink(missing_ok=True)
            own_blocks -= blocks
        write_atomically(self._ledger, [bytes(own_blocks + other_blocks)])

    def claim(self, size: int) -> bool:
        """Claims the space for a file of this size, and returns whether there was any."""
        blocks = _blocks(size)
        with self._ledger.open("ab", buffering=0) as ledger:
            if ledger.tell() + blocks > self._limit or blocks > self._spare_blocks():
                return False
            ledger.write(bytes(blocks))
            return ledger.tell() <= self._limit  # Another process may have claimed it first.

    def _room(self, used: int) -> float:
        """Returns how many blocks the cache may fill, including those that it uses."""
        on_disk = max(0, used + self._spare_blocks())
        if on_disk < self._limit:
            log.warning(
                f"The cache is limited to {on_disk / _BLOCKS_PER_GIB:.1f} GiB, to leave free space "
                f"on the disk of {self._root}. For more, set FOVEAL_CACHE to a folder on another."
            )
        return min(on_disk, self._limit)

    def _spare_blocks(self) -> int:
        return spare_bytes(self._root) // _BLOCK

    def _other_folders(self) -> list[Path]:
        folders = (path for path in self._root.iterdir() if _DATA_SET.fullmatch(path.name))
        return [path for path in folders if path != self.folder and not path.is_symlink()]


def digest(text: str) -> bytes:
    return hashlib.blake2b(os.fsencode(text), digest_size=16).digest()


def _entries(folder: Path) -> dict[str, int]:
    """Maps the name of each cache file in a folder to its size in blocks."""
    entries = {}
    with suppress(OSError), os.scandir(folder) as found:
        for file in found:
            if _ENTRY.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):  # Another run has just renamed it.
                    entries[file.name] = _blocks(file.stat().st_size)
    return entries


def _clear(folder: Path, entries: Collection[str]) -> None:
    with suppress(OSError):
        for name in entries:
            (folder / name).unlink(missing_ok=True)
        if entries:
            folder.rmdir()  # Fails if it holds anything else.


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)
