"""Lists a folder. Large ones are listed once, and again only when they change."""

import os
import time
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from foveal.data import disk_cache
from foveal.data.names import is_hidden, normal_name
from foveal.data.progress import with_progress

FILE, FOLDER, LINK = "f", "d", "l"

_WORTH_REMEMBERING = 200
# Some file systems keep times to two seconds, so a change just after a listing would not show.
_SETTLED_SECONDS = 3


def list_folder(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """The names that are not hidden, sorted, in runs of one kind. Raises OSError."""
    facts, subject = folder.stat(), f"listing {folder.absolute()}"
    stamp = f"{facts.st_ino} {facts.st_mtime_ns} {facts.st_ctime_ns}"
    if (known := disk_cache.recall(subject, stamp)) is not None:
        entries = os.fsdecode(known).split("\0")
    else:
        entries = _scan(folder)
        is_settled = time.time() - max(facts.st_mtime, facts.st_ctime) > _SETTLED_SECONDS
        if len(entries) >= _WORTH_REMEMBERING and is_settled:
            disk_cache.remember(subject, stamp, os.fsencode("\0".join(entries)))
    return ((kind, [entry[:-2] for entry in run]) for kind, run in groupby(entries, itemgetter(-1)))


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
