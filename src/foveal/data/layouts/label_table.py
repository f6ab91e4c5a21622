"""A table of image files and their labels, one or several to an image."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from foveal.data.config import DataConfig
from foveal.data.names import normal_name
from foveal.data.problems import Problems
from foveal.data.progress import with_progress
from foveal.data.samples import LabelledSamples
from foveal.data.stores.files import ImageFiles
from foveal.data.tables.entries import Entry, read_entries
from foveal.data.tables.read import Columns, MissingColumns, Row
from foveal.errors import InputError

_FLAGS = {"0": False, "1": True, "0.0": False, "1.0": True, "false": False, "true": True}
_NUMBERINGS = ("id", "index", "unnamed: 0")
_WHOLE_OR_EMPTY = re.compile(r"(-?\d+(\.0*)?)?")
# What pandas writes for a list.
_PRINTED_LIST = re.compile(r"\[(\s*(['\"]).*\2\s*|[\d\s,]*)\]")


def read_label_tables(
    tables: Mapping[Path, str], labelled: bool, config: DataConfig, problems: Problems
) -> dict[str, LabelledSamples]:
    if not labelled:
        splits = read_entries(tables, Columns(("image",), ("split",), config.columns), problems)
        return {
            name: LabelledSamples.unlabelled(_files(entries)) for name, entries in splits.items()
        }
    splits = _read(tables, config.columns, problems)
    rows = [entry.row for entries in splits.values() for entry in entries]
    _refuse_rows_of_flags(rows, next(iter(tables), None))
    # A comma may be part of a name, as in ImageNet's, so it separates only on request.
    usual = {None: "[;|]", True: "[;|,]", False: None}[config.multi_label]
    separator = re.escape(config.label_separator) if config.label_separator else usual
    is_multi = config.multi_label
    if is_multi is None:
        is_multi = any(len(_labels(row, separator) or "") > 1 for row in rows)
    return {
        name: _samples(entries, separator, is_multi, problems) for name, entries in splits.items()
    }


def _read(
    tables: Mapping[Path, str], named: Mapping[str, str], problems: Problems
) -> dict[str, list[Entry]]:
    try:
        return read_entries(tables, Columns(("image", "label"), ("split",), named), problems)
    except MissingColumns as refusal:
        # Perhaps each class has a column of its own, or the only other column numbers them.
        try:
            splits = read_entries(tables, Columns(("image",), ("split",), named, True), problems)
            return {name: [*map(_from_other_columns, entries)] for name, entries in splits.items()}
        except (InputError, KeyError):
            raise refusal from None


def _from_other_columns(entry: Entry) -> Entry:
    others = {
        k: cell for k, cell in (entry.row.others or {}).items() if k.lower() not in _NUMBERINGS
    }
    # Beside class folders, a metadata table's one column is no label.
    if len(others) == 1 and entry.table.stem.lower() != "metadata":
        (cell,) = others.values()
        if _WHOLE_OR_EMPTY.fullmatch(cell):
            return entry._replace(row=Row(entry.row.line, {**entry.row.cells, "label": cell}))
    flags = {name: _FLAGS[cell.lower()] for name, cell in others.items()}
    if len(flags) < 2:
        raise KeyError
    cells = {**entry.row.cells, "label": tuple(name for name, is_set in flags.items() if is_set)}
    return entry._replace(row=Row(entry.row.line, cells))


def _refuse_rows_of_flags(rows: Sequence[Row], table: Path | None) -> None:
    """[1, 0, 0] would otherwise be read as the classes 0 and 1."""
    lists = (_listed(row) or () for row in rows)
    if rows and all(len(names) > 1 and set(names) <= _FLAGS.keys() for names in lists):
        raise InputError(
            f"The labels of {table} are lists of 0 and 1. List the classes' names, or give each "
            "class a column."
        )


def _listed(row: Row) -> list[str] | None:
    cell = row.cells.get("label", "")
    if not isinstance(cell, str):
        return list(cell)
    if not _PRINTED_LIST.fullmatch(cell):
        return None
    return [quoted or number for _, quoted, number in re.findall(r"(['\"])(.*?)\1|(\d+)", cell)]


def _labels(row: Row, separator: str | None) -> list[str] | None:
    """None for an empty cell, which is not the same as a list that is empty."""
    cell, names = row.cells.get("label", ""), _listed(row)
    if names is None:
        if not cell:
            return None
        names = re.split(separator, str(cell)) if separator else [str(cell)]
    return list(dict.fromkeys(normal_name(name.strip()) for name in names if name.strip()))


def _samples(
    entries: Sequence[Entry], separator: str | None, is_multi: bool, problems: Problems
) -> LabelledSamples:
    found: dict[str, tuple[Entry, list[str]]] = {}
    contested = set()
    for entry in with_progress(entries, "reading labels", len(entries)):
        file, names = entry.files["image"], _labels(entry.row, separator)
        path = entry.table.parent / file if file in found or not names or len(names) > 1 else None
        if names is None or not (is_multi or len(names) == 1):
            problems.note(
                path, f"{entry.place} gives it {'several labels' if names else 'no label'}"
            )
        elif file not in found:
            found[file] = entry, names
        elif is_multi:
            found[file][1].extend(names)
        elif names == found[file][1]:
            problems.note(path, f"{entry.place} repeats line {found[file][0].row.line}")
        else:
            contested.add(file)
            problems.note(
                path,
                f"{entry.place} calls it '{names[0]}' and line {found[file][0].row.line} "
                f"'{found[file][1][0]}', so it is left out. If both hold, give --multi-label",
            )
    _note_lookalikes(found.values(), problems)
    kept = [pair for file, pair in found.items() if file not in contested]
    images = _files([entry for entry, _ in kept])
    if is_multi:
        return LabelledSamples.tagged(images, [names for _, names in kept])
    return LabelledSamples.named(images, [names[0] for _, names in kept])


def _note_lookalikes(labelled: Iterable[tuple[Entry, list[str]]], problems: Problems) -> None:
    """Cat and cat stay two classes, as A and a must among letters, but it is usually a slip."""
    firsts: dict[str, Entry] = {}
    for entry, names in labelled:
        for name in names:
            firsts.setdefault(name, entry)
    spellings: dict[str, str] = {}
    for name, entry in firsts.items():
        other = spellings.setdefault(re.sub(r"[\s_.*]", "", name.casefold()), name)
        if not name.isprintable():
            problems.note(entry.table, f"{entry.place} has the odd label {name!r}")
        elif other != name and len(name) > 2 and any(map(str.isalpha, name)):
            problems.note(entry.table, f"{entry.place} makes '{name}' a class beside '{other}'")


def _files(entries: Sequence[Entry]) -> ImageFiles:
    root = entries[0].table.parent if entries else Path()
    return ImageFiles.of(root, dict.fromkeys(entry.files["image"] for entry in entries))
