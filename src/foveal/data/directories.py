"""Lists a folder. Large ones are listed once, and again only when they change."""

import hashlib
import os
import re
import time
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from foveal.data import disk_cache
from foveal.data.names import is_hidden, normal_name
from foveal.data.progress import with_progress
from foveal.data.stamps import are_settled

FILE, FOLDER, LINK = "f", "d", "l"

_WORTH_REMEMBERING = 200
_MOUNTS = Path("/proc/self/mountinfo")


class Listing(NamedTuple):
    runs: Iterator[tuple[str, list[str]]]
    """The names that are not hidden, sorted, in runs of one kind."""
    digest: str | None
    """Of the names, where the folder's times may not show that they changed."""


def list_folder(folder: Path) -> Listing:
    """Raises OSError."""
    facts, digest = folder.stat(), None
    if _is_fuse(facts.st_dev):
        entries = _scan(folder)
        digest = hashlib.sha256(os.fsencode("\0".join(entries))).hexdigest()
    else:
        entries = _recall_or_scan(folder, facts)
    runs = groupby(entries, itemgetter(-1))
    return Listing(((kind, [entry[:-2] for entry in run]) for kind, run in runs), digest)


@cache
def _is_fuse(device: int) -> bool:
    """Buckets are mounted so, and give a folder no new time when a file is added to it."""
    try:
        mounts = _MOUNTS.read_bytes()
    except OSError:
        return False
    pattern = rb"(?m)^\d+ \d+ %d:%d .* - fuse" % (os.major(device), os.minor(device))
    return re.search(pattern, mounts) is not None


def _recall_or_scan(folder: Path, facts: os.stat_result) -> list[str]:
    subject = f"listing {folder.absolute()}"
    stamp = f"{facts.st_ino} {facts.st_mtime_ns} {facts.st_ctime_ns}"
    if (known := disk_cache.recall(subject, stamp)) is not None:
        return os.fsdecode(known).split("\0")
    began, entries = time.time(), _scan(folder)
    times = [(0, facts.st_mtime_ns, facts.st_ctime_ns)]
    if len(entries) >= _WORTH_REMEMBERING and are_settled(times, began):
        disk_cache.remember(subject, stamp, os.fsencode("\0".join(entries)))
    return entries


def _scan(folder: Path) -> list[str]:
    """Each name, then a character that sorts before all others, then its kind."""
    with os.scandir(folder) as found:
        entries = [
            f"{e.name}\1{LINK if e.is_symlink() else FOLDER if e.is_dir() else FILE}"
            for e in with_progress(found, f"listing {folder}")
            if not is_hidden(e.name)
        ]
    entries.sort(key=normal_name)
    return entries
