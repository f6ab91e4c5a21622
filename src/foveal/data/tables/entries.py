"""The rows of tables, by split, with the files that they name."""

import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from foveal.data.problems import Problems
from foveal.data.progress import with_progress
from foveal.data.split_names import SPLIT_NAMES, split_named_in
from foveal.data.stores.files import ImageFiles
from foveal.data.survey.survey import Survey
from foveal.data.tables.columns import Columns, Row
from foveal.data.tables.file_finder import FileFinder, Surroundings
from foveal.data.tables.read import read_table
from foveal.data.threads import chunks, in_threads
from foveal.errors import InputError, listing

_FILE_ROLES = ("image", "mask")
_CHUNK = 256


class Entry(NamedTuple):
    table: Path
    row: Row
    files: dict[str, str]
    """By role, from the table's folder."""

    @property
    def place(self) -> str:
        return f"line {self.row.line} of {self.table.name}"


class Join(NamedTuple):
    """For a table whose rows name their images by an id that another table explains."""

    source: Path
    column: str | None
    """The id's column, unless it has a usual name for images."""
    files: Mapping[str, Sequence[str]]
    """Each id's images, from the source's folder."""


def read_entries(
    tables: Mapping[Path, str],
    columns: Columns,
    problems: Problems,
    around: Surroundings | None = None,
    joins: Mapping[Path, Join] | None = None,
) -> dict[str, list[Entry]]:
    """The rows whose files exist, by split. Each table has the split of rows that name none."""
    if unknown := sorted(columns.named.keys() - {*columns.required, *columns.optional}):
        roles = listing((*columns.required, *columns.optional))
        raise InputError(f"columns has no use for '{unknown[0]}' here. It takes {roles}.")
    splits: dict[str, list[Entry]] = {}
    for table, default in tables.items():
        near, join = around or Surroundings(Survey(table)), (joins or {}).get(table)
        own = columns.naming(image=join.column) if join and join.column else columns
        try:
            rows = read_table(table, own, near.knows, problems)
            for name, found in _by_split(table, rows, default, problems).items():
                entries = (
                    _joined(table, found, join, problems)
                    if join
                    else _with_files(table, found, name, own, near, problems)
                )
                splits.setdefault(name or "train", []).extend(list(entries))
        except InputError:
            # Competitions ship an unlabelled test table, which is no reason not to train.
            if default != "test" or len(tables) == 1:
                raise
            problems.note(table, "it cannot be read as a test split, so it is left out")
    return splits if any(splits.values()) else {}


def images_of(entries: Sequence[Entry], role: str = "image") -> ImageFiles:
    """The entries' images, named from the folder of the first one's table."""
    first = entries[0].table if entries else Path("table")
    starts = {table: _from(first, table) for table in {entry.table for entry in entries}}
    return ImageFiles.of(first.parent, (_below(starts[e.table], e.files[role]) for e in entries))


def _by_split(
    table: Path, rows: Iterator[Row], default: str, problems: Problems
) -> dict[str, list[Row]]:
    splits, before = dict[str, list[Row]](), len(problems)
    for row in with_progress(rows, f"reading {table.name}"):
        name = row.text("split") if "split" in row.cells else default
        if row.fault or (not name and "split" in row.cells):
            problems.note(table, f"line {row.line} is left out: {row.fault or 'it has no split'}")
        else:
            plain = unicodedata.normalize("NFKC", name).strip(". ")
            splits.setdefault(SPLIT_NAMES.get(plain.lower(), plain), []).append(row)
    for name, own in splits.items():
        if name and split_named_in(name) != name:
            place = f"line {own[0].line} begins the split '{name}'"
            problems.note(table, f"{place}, which is not train, val or test, so runs do not use it")
    if not splits and len(problems) == before:
        raise InputError(f"{table} has no rows.")
    return splits


def _with_files(
    table: Path,
    rows: Sequence[Row],
    split: str,
    columns: Columns,
    around: Surroundings,
    problems: Problems,
) -> Iterator[Entry]:
    finders = {
        role: FileFinder(table, [row.text(role) for row in rows], around, role, split)
        for role in _FILE_ROLES
        if role in columns.required
    }

    def find(part: slice) -> list[dict[str, str]]:
        return [
            {role: finder.find(row.text(role)) or "" for role, finder in finders.items()}
            for row in rows[part]
        ]

    found = chain.from_iterable(in_threads(find, chunks(len(rows), _CHUNK)))
    activity = f"finding the files of {table.name}"
    for row, files in zip(rows, with_progress(found, activity, len(rows)), strict=True):
        entry = Entry(table, row, files)
        if role := next((role for role, file in files.items() if not file), None):
            lack = finders[role].why_not(row.text(role))
            problems.note(table.parent / (row.text(role) or table.name), f"{entry.place} {lack}")
        else:
            yield entry


def _joined(table: Path, rows: Sequence[Row], join: Join, problems: Problems) -> Iterator[Entry]:
    start = _from(table, join.source)
    for row in rows:
        if not (files := join.files.get(key := row.text("image"), ())):
            problems.note(table, f"line {row.line} has '{key}', which {join.source.name} lacks")
        yield from (Entry(table, row, {"image": _below(start, file)}) for file in files)


def _from(table: Path, other: Path) -> str:
    """The way from one table's folder to another's."""
    return "" if table.parent == other.parent else os.path.relpath(other.parent, table.parent)


def _below(start: str, path: str) -> str:
    return os.path.normpath(os.path.join(start, path)) if start else path  # noqa: PTH118
