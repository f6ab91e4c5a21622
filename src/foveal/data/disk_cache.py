"""Answers that take long to find, kept between commands. Losing them loses only time."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

MANY = 10_000
"""The number of samples from which answers about a data set are worth keeping."""
_RESERVE_BYTES = 16 * 2**30


def cache_folder() -> Path:
    if own := os.environ.get("FOVEAL_CACHE"):
        return Path(own)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "foveal")


def frames_folder() -> Path:
    """Where DataFrames and Hugging Face data sets are stored for the runs that train on them.

    Nothing may evict these: only the user's program can store them again.
    """
    return cache_folder().absolute() / "frames"


def spare_bytes(folder: Path) -> int:
    """What a cache may still take of this folder's disk. The rest is left for checkpoints."""
    disk = shutil.disk_usage(folder)
    return disk.free - min(_RESERVE_BYTES, disk.total // 4)


def knows(subject: str) -> bool:
    return os.path.isfile(_path(subject))  # noqa: PTH113


def recall(subject: str, stamp: str) -> bytes | None:
    """What was remembered of the subject, if its stamp is the same and the file is whole."""
    try:
        with _path(subject).open("rb", buffering=0) as file:
            seal, content = file.read(32), file.read()
    except OSError:
        return None
    return content if seal == _seal(stamp, content) else None


def remember(subject: str, stamp: str, content: bytes) -> None:
    with suppress(OSError):
        _path(subject).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(_path(subject), [_seal(stamp, content), content])


def write_atomically(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """Writes a new file and renames it into place, so that it never writes through a link."""
    scratch = Path(f"{path}-{secrets.token_hex(8)}.partial")
    file = scratch.open("xb")
    try:
        with file:
            file.writelines(parts)
        scratch.replace(path)
    except OSError:
        scratch.unlink(missing_ok=True)
        raise


def _path(subject: str) -> Path:
    return cache_folder() / "listings" / hashlib.sha256(os.fsencode(subject)).hexdigest()[:32]


def _seal(stamp: str, content: bytes) -> bytes:
    return hashlib.sha256(stamp.encode() + hashlib.sha256(content).digest()).digest()
