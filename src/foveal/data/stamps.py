"""Tells from the file system alone whether files have changed."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from foveal.data.names import Names
from foveal.data.progress import with_progress
from foveal.data.threads import chunks, in_threads

# Some file systems keep times to two seconds, so a change just after a look would not show.
_SETTLED_SECONDS = 3
_CHUNK = 256


def stamp_of(path: str) -> tuple[int, int, int]:
    """Returns size, mtime and ctime. Tools that copy files can restore mtime, but not ctime."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return 0, 0, 0
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamps_of(paths: Names, root: Path = Path()) -> NDArray[np.int64]:
    """A row for each path, which is absolute or starts from `root`."""
    stamps, start = np.zeros((len(paths), 3), np.int64), os.path.join(root, "")  # noqa: PTH118

    def look(rows: slice) -> int:
        stamps[rows] = found = [
            stamp_of(path if os.path.isabs(path) else start + path)  # noqa: PTH117
            for path in paths.between(rows)
        ]
        return len(found)

    counts = in_threads(look, chunks(len(paths), _CHUNK))
    sum(with_progress(counts, "reading file sizes", len(paths), int))
    return stamps


def are_settled(stamps: NDArray[np.int64] | Sequence[Sequence[int]], seconds: float) -> bool:
    """Whether any change after this time, in `time.time`'s seconds, gives another stamp."""
    return bool(np.asarray(stamps)[:, 1:].max(initial=0) / 1e9 < seconds - _SETTLED_SECONDS)
