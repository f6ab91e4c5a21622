"""An index that reads one value of a Parquet row group without decompressing the others.

Snappy and zstd cannot shrink a JPEG or a PNG, so they leave most of it in the file as it is, in a
few long pieces. The index holds where those lie, and a copy of the bytes between them. The pieces
are found by comparing bytes, so nothing here depends on a codec or an encoding: at worst, the
index is a copy of all the values.

The file holds a record for each value, then an entry for each row, the first row's last.
"""

import hashlib
import os
import re
import struct
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveal.data.disk_cache import cache_folder, spare_bytes, write_atomically
from foveal.data.stamps import are_settled, stamp_of
from foveal.data.stores.row_groups import Cell, Lack

_FORMAT = 1
_ENTRY, _SEAL = struct.Struct("<QIIIB"), struct.Struct("<I")
_PIECE = struct.Struct("<IQI")
"""How many of the record's own bytes come before it, its offset in the Parquet file, its size."""
_OWN_FILE = re.compile(r"[0-9a-f]{32}(-[0-9a-f]+\.partial)?")
_UNUSED_SECONDS = 24 * 3600
# Any value would do that padding and text are not made of.
_ANCHOR, _KEY_BYTES = 0xA7, 8
_SHORTEST_PIECE = 1024


class _Entry(NamedTuple):
    offset: int
    pieces: int
    size: int
    checksum: int
    lack: int


class RowGroupIndex:
    def __init__(self, file: Path, column: str, group: int) -> None:
        name = os.fsencode(f"{file.absolute()} {group} {column}")
        self._file, self._path = file, _folder() / hashlib.sha256(name).hexdigest()[:32]
        now, stamp = time.time(), stamp_of(str(file))
        # An index of a file that has only just been written lapses, as it may miss a change.
        state = f"{_FORMAT} {stamp} {are_settled([stamp], now)} "
        self._stamp = zlib.crc32(state.encode() + name)

    def read(self, row: int) -> Cell | None:
        """None if the index is missing, damaged, or of the file as it was before a change."""
        try:
            with self._path.open("rb", buffering=0) as index:
                index.seek(-(row + 1) * (_ENTRY.size + _SEAL.size), os.SEEK_END)
                packed = index.read(_ENTRY.size + _SEAL.size)
                if packed != self._sealed(packed[: _ENTRY.size], row):
                    return None
                entry = _Entry(*_ENTRY.unpack_from(packed))
                index.seek(entry.offset)
                record = index.read(entry.size)
        except OSError:
            return None
        if zlib.crc32(record) != entry.checksum:
            return None
        return Lack(entry.lack) if entry.lack else self._assemble(record, entry.pieces)

    def renew(self) -> bool:
        """Marks it as in use. False if it must be written."""
        with suppress(OSError):
            os.utime(self._path)
        return self.read(0) is not None

    def write(self, cells: Iterable[Cell], rows: Iterable[int], span: range) -> bool:
        """Returns whether it could.

        Args:
            cells: The group's distinct values.
            rows: The number of each row's value.
            span: The bytes of the Parquet file that hold them.
        """
        with self._file.open("rb") as file:
            file.seek(span.start)
            finder = _PieceFinder(file.read(len(span)), span.start)
        records, entries, offset = list[bytes](), list[bytes](), 0
        for cell in cells:
            pieces, record = finder.record_of(cell) if isinstance(cell, bytes) else (0, b"")
            lack = cell if isinstance(cell, Lack) else 0
            entries.append(_ENTRY.pack(offset, pieces, len(record), zlib.crc32(record), lack))
            records.append(record)
            offset += len(record)
        table = [self._sealed(entries[value], row) for row, value in enumerate(rows)]
        with suppress(OSError):
            if _make_room(offset + sum(map(len, table))):
                write_atomically(self._path, [*records, *reversed(table)])
                return True
        return False

    def _sealed(self, entry: bytes, row: int) -> bytes:
        return entry + _SEAL.pack(zlib.crc32(b"%d %b" % (row, entry), self._stamp))

    def _assemble(self, record: bytes, pieces: int) -> bytes:
        if not pieces:
            return record
        parts, at = list[bytes | memoryview](), pieces * _PIECE.size
        places = [*_PIECE.iter_unpack(record[:at])]
        reach = 2 * sum(size for _, _, size in places)
        start, stored = 0, memoryview(b"")
        with self._file.open("rb") as file:
            for before, offset, size in places:
                if not start <= offset <= offset + size <= start + len(stored):
                    # One read for all that lie near. Several would set off the system's readahead.
                    ends = (o + s for _, o, s in places if o <= offset + reach)
                    file.seek(start := offset)
                    stored = memoryview(file.read(max(ends) - start))
                parts += record[at : at + before], stored[offset - start : offset - start + size]
                at += before
        return b"".join([*parts, record[at:]])


class _PieceFinder:
    """Matches values to the file at anchors: the bytes of one value, with those that follow."""

    def __init__(self, stored: bytes, offset: int) -> None:
        self._stored, self._offset = stored, offset
        places, keys = _anchors(stored)
        order = np.argsort(keys)
        self._places, self._keys = places[order], keys[order]

    def record_of(self, value: bytes) -> tuple[int, bytes]:
        """The number of pieces, and the pieces' places followed by the rest of the value."""
        pieces, rest, done = [], [], 0
        for start, stop, shift in self._runs(value):
            start = max(start, done)
            if self._stored.startswith(memoryview(value)[start:stop], start + shift):
                pieces.append(_PIECE.pack(start - done, self._offset + start + shift, stop - start))
                rest.append(value[done:start])
                done = stop
        return len(pieces), b"".join([*pieces, *rest, value[done:]])

    def _runs(self, value: bytes) -> Iterator[list[int]]:
        """Stretches whose anchors all lie in the file, shifted by the same distance."""
        if len(value) < 2 * _SHORTEST_PIECE or not len(self._keys):
            return
        places, keys = _anchors(value)
        nearest = self._keys.searchsorted(keys).clip(max=len(self._keys) - 1)
        is_found = self._keys[nearest] == keys
        if len(places := places[is_found]):
            shifts = self._places[nearest[is_found]] - places
            edges = np.flatnonzero(shifts[1:] != shifts[:-1])
            firsts, lasts = np.append(0, edges + 1), np.append(edges, len(places) - 1)
            runs = np.stack([places[firsts], places[lasts] + _KEY_BYTES, shifts[firsts]], 1)
            yield from runs[runs[:, 1] - runs[:, 0] >= _SHORTEST_PIECE].tolist()


def _anchors(content: bytes) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    count = max(0, len(content) - _KEY_BYTES + 1)
    places = np.flatnonzero(np.frombuffer(content, np.uint8, count) == _ANCHOR)
    return places, np.ndarray(count, np.uint64, content, strides=(1,))[places]


def _folder() -> Path:
    return cache_folder() / "parquet"


def _make_room(size: int) -> bool:
    """If the disk is too full, deletes the indexes that no run has begun with for a day."""
    _folder().mkdir(parents=True, exist_ok=True)
    if size > spare_bytes(_folder()):
        with os.scandir(_folder()) as found:
            own = [f for f in found if _OWN_FILE.fullmatch(f.name)]
        for file in own:
            with suppress(FileNotFoundError):  # Another process was quicker.
                is_plain = file.is_file(follow_symlinks=False)
                if is_plain and file.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                    Path(file).unlink()
    return size <= spare_bytes(_folder())
