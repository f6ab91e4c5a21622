"""The images that `--exclude` names."""

import hashlib
import logging
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from foveal.data import disk_cache
from foveal.data.names import normal_name
from foveal.data.samples import Samples
from foveal.data.tables.columns import Columns, MissingColumns
from foveal.data.tables.read import read_table
from foveal.errors import InputError, listing

log = logging.getLogger(__name__)


def relative_to_data(name: str, data: str) -> str:
    """An image's name from the data's folder, or in full if it lies elsewhere."""
    if data.startswith("builtin:"):
        return name
    path, root = Path(_spelling(name)), _root(data)
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else str(path)


def note_as_written(table: Path) -> None:
    disk_cache.remember(_subject(table), "", b"")


def may_be_edited(table: Path) -> bool:
    """Whether a table of suspects is there, and is not known to be as foveal wrote it."""
    return table.is_file() and disk_cache.recall(_subject(table), "") is None


def find_excluded(file: str, data: str, splits: Mapping[str, Samples]) -> dict[str, list[int]]:
    """Each split's samples that the table names: from the data's folder, its own, or here."""
    if not (table := Path(file)).is_file():
        raise InputError(f"{file} is not a file. Give --exclude a table or a list of images.")
    places: dict[str, list[tuple[str, int]]] = {}
    for split, samples in splits.items():
        for index in range(len(samples)):
            places.setdefault(_spelling(samples.images.name(index)), []).append((split, index))
    roots = _root(data), table.parent, Path()

    def find(cell: str) -> list[tuple[str, int]]:
        # The apostrophe keeps a spreadsheet from running a name as a formula.
        names = (cell, cell.removeprefix("'"), cell.replace("\\", "/"))
        found = (places.get(_spelling(str(root / name))) for root in roots for name in names)
        return next(filter(None, found), [])

    try:
        rows = read_table(table, Columns(("image",), (), {}), lambda cell: bool(find(cell)))
        matches = {cell: find(cell) for row in rows if (cell := row.text("image"))}
    except MissingColumns as error:
        raise InputError(f"{file} names no images. List them in a column named path.") from error
    unknown = [cell for cell, found in matches.items() if not found]
    if unknown and len(unknown) == len(matches):
        raise InputError(
            f"{file} names no image of {data}. It has {listing(unknown)}. Give the paths from the "
            "data's folder, as `foveal check --deep --out` writes them."
        )
    if unknown:
        log.warning(f"{file} also names what is not in the data: {listing(unknown)}.")
    chosen = sorted({place for found in matches.values() for place in found})
    return {split: [index for own, index in chosen if own == split] for split in splits}


def _subject(table: Path) -> str:
    return f"suspects {hashlib.sha256(table.read_bytes()).hexdigest()}"


def _root(data: str) -> Path:
    path = Path(data).expanduser()
    return Path(_real(str((path if path.is_dir() else path.parent).absolute())))


def _spelling(name: str) -> str:
    """The file itself is not resolved, as links to one image are samples of their own."""
    folder, file = os.path.split(os.path.abspath(name))  # noqa: PTH100
    return normal_name(os.path.join(_real(folder), file))  # noqa: PTH118


@cache
def _real(folder: str) -> str:
    return normal_name(os.path.realpath(folder))
