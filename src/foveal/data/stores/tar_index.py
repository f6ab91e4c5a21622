"""The list of a tar's members. A tar has none, so a long one is made once and kept."""

import os
import tarfile
import time
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from foveal.data import disk_cache
from foveal.data.names import Names
from foveal.data.packing import pack, unpack
from foveal.data.stamps import are_settled, stamp_of
from foveal.data.stores.base import Indices

_FORMAT = 1
_WORTH_KEEPING = 200


class TarIndex(NamedTuple):
    names: Names
    places: Indices
    """Each member's offset and size. The size is -1 if it is not a plain file."""
    unread: int
    """The bytes after the last member, or 0 if they are only the usual padding."""


def tar_index(archive: Path) -> TarIndex:
    """Raises what tarfile does of a damaged archive."""
    began, stamp = time.time(), stamp_of(str(archive))
    subject, state = f"tar {archive.absolute()}", f"{_FORMAT} {stamp}"
    if known := disk_cache.recall(subject, state):
        return unpack(known, [TarIndex])  # type: ignore[no-any-return]
    index = _scan(archive)
    if len(index.names) >= _WORTH_KEEPING and are_settled([stamp], began):
        disk_cache.remember(subject, state, pack(index, [TarIndex]))
    return index


def _scan(archive: Path) -> TarIndex:
    with archive.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as opened:
        entries = [entry for entry in opened if not entry.isdir()]
        places = [
            (e.offset_data, e.size if e.isreg() and not e.issparse() else -1) for e in entries
        ]
        return TarIndex(
            Names.of(entry.name for entry in entries),
            np.array(places, np.int64).reshape(-1, 2),
            _bytes_unread(file, opened.offset),
        )


def _bytes_unread(tar: IO[bytes], end: int) -> int:
    """tarfile takes a cut between two members, a damaged header or a zeroed one for the end."""
    # Two blocks of zeros end an archive, and more fill up its last record.
    padding = 2 * tarfile.BLOCKSIZE
    padding += -(end + padding) % tarfile.RECORDSIZE
    tar.seek(end)
    rest = tar.read(padding + 1)
    if not rest.startswith(bytes(tarfile.BLOCKSIZE)):
        raise EOFError("it breaks off")
    return tar.seek(0, os.SEEK_END) - end if len(rest) > padding or any(rest) else 0
