"""Tables that name image files: what every kind of them has in common."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from foveal.data.directories import files_in, subfolders
from foveal.data.problems import Problems
from foveal.data.progress import with_progress
from foveal.data.split_names import SPLIT_NAMES, split_named_in
from foveal.data.tables.file_finder import FileFinder
from foveal.data.tables.read import TABLE_SUFFIXES, Columns, Row, is_table, read_table
from foveal.errors import InputError, listing

FILE_ROLES = {"image": ("im", "photo", "jp"), "mask": ("mask", "seg", "label", "ann")}
_LONE_TABLES = ("labels", "metadata", "annotations", "data", "_classes")


class Entry(NamedTuple):
    table: Path
    row: Row
    files: dict[str, str]
    """By role, from the table's folder."""

    @property
    def place(self) -> str:
        return f"line {self.row.line} of {self.table.name}"


def find_tables(path: Path) -> dict[Path, str]:
    """The table itself, or a folder's tables, each with the split of rows that name none."""
    if not path.is_dir():
        return {path: "train"} if is_table(path) else {}
    tables = _tables_in(path)
    names = {table: split_named_in(table.stem) for table in filter(is_named_for_labels, tables)}
    if "train" in names.values():
        rivals = {name: [t for t in names if names[t] == name] for name in names.values() if name}
        return {min(own, key=_preference): name for name, own in rivals.items()}
    within = {
        min(own, key=_preference): SPLIT_NAMES[name.lower()]
        for name in subfolders(path)
        if name.lower() in SPLIT_NAMES
        and (own := list(filter(is_named_for_labels, _tables_in(path / name))))
    }
    named = [table for table, name in names.items() if not name and table.suffix.lower() != ".txt"]
    if named:
        return {min(named, key=_preference): "train"}
    others = [table for table in tables if table.suffix.lower() != ".txt"]
    return within or ({others[0]: "train"} if len(others) == 1 else {})


def is_named_for_labels(table: Path) -> bool:
    stem = table.stem.lower()
    return (stem in _LONE_TABLES or split_named_in(table.stem) is not None) and "pred" not in stem


def _preference(table: Path) -> tuple[bool, bool, bool, int]:
    """train.csv or train_labels.csv, before train_sizes.csv."""
    stem = table.stem.lower()
    return stem not in SPLIT_NAMES, "label" not in stem, table.suffix.lower() == ".txt", len(stem)


def _tables_in(folder: Path) -> list[Path]:
    return [folder / name for name in files_in(folder) if name.lower().endswith(TABLE_SUFFIXES)]


def read_entries(
    tables: Mapping[Path, str], columns: Columns, problems: Problems
) -> dict[str, list[Entry]]:
    """The rows whose files exist, by split."""
    if unknown := sorted(columns.named.keys() - {*columns.required, *columns.optional}):
        roles = listing((*columns.required, *columns.optional))
        raise InputError(f"columns has no use for '{unknown[0]}' here. It takes {roles}.")
    splits: dict[str, list[Entry]] = {}
    for table, default in tables.items():
        try:
            by_split = _by_split(table, default, columns, problems)
        except InputError:
            # Competitions ship an unlabelled test table, which is no reason not to train.
            if default != "test":
                raise
            problems.note(table, "it cannot be read as a test split, so it is left out")
            continue
        for name, rows in by_split.items():
            splits.setdefault(name, []).extend(_with_files(table, name, rows, columns, problems))
    return splits if any(splits.values()) else {}


def _by_split(
    table: Path, default: str, columns: Columns, problems: Problems
) -> dict[str, list[Row]]:
    splits: dict[str, list[Row]] = {}
    for row in with_progress(read_table(table, columns), f"reading {table.name}"):
        name = row.text("split") if "split" in row.cells else default
        if row.fault or not name:
            problems.note(table, f"line {row.line} is left out: {row.fault or 'it has no split'}")
        else:
            plain = unicodedata.normalize("NFKC", name).strip(". ")
            splits.setdefault(SPLIT_NAMES.get(plain.lower(), plain), []).append(row)
    for name, rows in splits.items():
        if split_named_in(name) != name:
            place = f"line {rows[0].line} begins the split '{name}'"
            problems.note(table, f"{place}, which is not train, val or test, so runs do not use it")
    if not splits and not problems:
        raise InputError(f"{table} has no rows.")
    return splits


def _with_files(
    table: Path, split: str, rows: Sequence[Row], columns: Columns, problems: Problems
) -> Iterator[Entry]:
    finders = {
        role: FileFinder(table, [row.text(role) for row in rows], (split, *hints))
        for role, hints in FILE_ROLES.items()
        if role in columns.required
    }
    for row in with_progress(rows, f"finding the files of {table.name}", len(rows)):
        files = {role: finder.find(row.text(role)) or "" for role, finder in finders.items()}
        entry = Entry(table, row, files)
        if role := next((role for role, file in files.items() if not file), None):
            lack = f"names this {role}, which is missing" if row.text(role) else f"has no {role}"
            problems.note(table.parent / (row.text(role) or table.name), f"{entry.place} {lack}")
        else:
            yield entry
