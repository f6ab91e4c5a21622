"""The images below a folder. Large folders are listed once, and again only when they change."""

import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from foveal.data import disk_cache
from foveal.data.images.decode import SUFFIXES, UNSUPPORTED
from foveal.data.names import is_hidden, normal_name
from foveal.data.problems import Problems
from foveal.data.progress import with_progress
from foveal.errors import InputError

_WORTH_REMEMBERING = 200
# Some file systems keep times to two seconds, so a change just after a listing would not show.
_SETTLED_SECONDS = 3
_FILE, _FOLDER, _LINK = "f", "d", "l"


def subfolders(folder: Path) -> list[str]:
    return [name for kind, name in _entries(folder) if _is_folder(folder, kind, name)]


def files_in(folder: Path) -> list[str]:
    return [name for kind, name in _entries(folder) if not _is_folder(folder, kind, name)]


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def find_images(top: Path, problems: Problems, avoid: Collection[str] = ()) -> Iterator[str]:
    """Their paths from `top`, once each and in a fixed order, following links.

    `avoid` holds the real paths of folders not to enter.
    """
    real, seen = Path(os.path.realpath(top)), set[str]()
    # A stack of open folders, because they can be nested deeper than Python can recurse.
    stack = [("", top, _entries(top))]
    while stack:
        prefix, folder, entries = stack[-1]
        for kind, name in entries:
            if kind == _LINK:
                target = os.path.realpath(folder / name)
                # What lies below the top is found under its own name; what lies above is a loop.
                within, above = Path(target).is_relative_to(real), real.is_relative_to(target)
                within = within and not any(map(is_hidden, Path(target).relative_to(real).parts))
                if target in seen or target in avoid or within or above:
                    continue
                seen.add(target)
            if _is_folder(folder, kind, name):
                stack.append((f"{prefix}{name}/", folder / name, _entries(folder / name)))
                break
            if is_image_name(name):
                yield prefix + name
            elif name.lower().endswith(UNSUPPORTED):
                problems.note(folder / name, "this format is not read; save it as JPEG or PNG")
        else:
            stack.pop()


def _is_folder(folder: Path, kind: str, name: str) -> bool:
    # Where a link leads can change without a trace in the folder that holds it.
    return kind == _FOLDER or (kind == _LINK and os.path.isdir(folder / name))  # noqa: PTH112


def _entries(folder: Path) -> Iterator[tuple[str, str]]:
    try:
        facts, subject = folder.stat(), f"listing {folder.absolute()}"
        stamp = f"{facts.st_ino} {facts.st_mtime_ns} {facts.st_ctime_ns}"
        if (known := disk_cache.recall(subject, stamp)) is not None:
            entries = os.fsdecode(known).split("\0")
        else:
            entries = _scan(folder)
            is_settled = time.time() - max(facts.st_mtime, facts.st_ctime) > _SETTLED_SECONDS
            if len(entries) >= _WORTH_REMEMBERING and is_settled:
                disk_cache.remember(subject, stamp, os.fsencode("\0".join(entries)))
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}.") from error
    return ((entry[-1], entry[:-2]) for entry in entries)


def _scan(folder: Path) -> list[str]:
    """Each name, then a character that sorts before all others, then its kind."""
    with os.scandir(folder) as found:
        entries = [
            f"{e.name}\1{_LINK if e.is_symlink() else _FOLDER if e.is_dir() else _FILE}"
            for e in with_progress(found, f"listing {folder}")
            if not is_hidden(e.name)
        ]
    entries.sort(key=normal_name)
    return entries
