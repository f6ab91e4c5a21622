"""A table of image files and their labels, one or several to an image."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from foveal.data.config import DataConfig
from foveal.data.layouts.label_columns import read_labels
from foveal.data.layouts.tables import ReadRows
from foveal.data.names import normal_name
from foveal.data.problems import Problems
from foveal.data.progress import with_progress
from foveal.data.samples import LabelledSamples, evenly_spaced
from foveal.data.tables.columns import Columns, Row
from foveal.data.tables.entries import Entry, images_of
from foveal.errors import InputError

_FLAGS = {"0", "1", "0.0", "1.0", "false", "true"}
# What pandas writes for a list.
_PRINTED_LIST = re.compile(r"\[(\s*(['\"]).*\2\s*|[\d\s,]*)\]")
# A name and a box's four numbers, once for each object.
_BOXED = re.compile(r"(\S+)(\s+-?[\d.]+){4}(\s+\1(\s+-?[\d.]+){4})*")


def read_image_tables(
    config: DataConfig, read: ReadRows, _: Problems
) -> dict[str, LabelledSamples]:
    splits = {}
    for name, entries in read(Columns(("image",), ("split",), config.columns)).items():
        images = images_of(entries)
        firsts = {path: at for at, path in reversed([*enumerate(images.paths)])}
        splits[name] = LabelledSamples.unlabelled(
            images.take(np.sort([*firsts.values()]).astype(int))
        )
    return splits


def read_label_tables(
    config: DataConfig, read: ReadRows, problems: Problems
) -> dict[str, LabelledSamples]:
    splits = read_labels(read, config.columns, problems)
    entries = [entry for own in splits.values() for entry in own]
    _refuse_rows_of_flags(entries)
    # A comma may be part of a name, as in ImageNet's, so it separates only on request.
    usual = {None: "[;|]", True: "[;|,]", False: None}[config.multi_label]
    separator = re.escape(config.label_separator) if config.label_separator else usual
    separator = r"\s" if separator and not separator.strip("\\ ") else separator
    is_multi = config.multi_label
    if is_multi is None:
        is_multi = any(len(_labels(entry.row, separator) or "") > 1 for entry in entries)
    return {name: _samples(own, separator, is_multi, problems) for name, own in splits.items()}


def _refuse_rows_of_flags(entries: Sequence[Entry]) -> None:
    """[1, 0, 0] would otherwise be read as the classes 0 and 1."""
    cells = (entry.row for entry in entries)
    if entries and all(
        len(names := _listed(row) or ()) > 1 and {*names} <= _FLAGS for row in cells
    ):
        raise InputError(
            f"The labels of {entries[0].table} are lists of 0 and 1. List the classes' names, or "
            "give each class a column."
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
    cell, names = row.text("label"), _listed(row)
    if names is None:
        if not cell:
            return None
        if separator != r"\s" and not cell[0].isdigit() and (boxed := _BOXED.fullmatch(cell)):
            cell = boxed[1]
        names = re.split(separator, cell) if separator else [cell]
    return list(dict.fromkeys(normal_name(name.strip()) for name in names if name.strip()))


def _samples(
    entries: Sequence[Entry], separator: str | None, is_multi: bool, problems: Problems
) -> LabelledSamples:
    images, found, contested = images_of(entries), dict[str, tuple[int, list[str]]](), set[str]()
    rows = with_progress(zip(entries, images.paths, strict=True), "reading labels", len(entries))
    for at, (entry, file) in enumerate(rows):
        names = _labels(entry.row, separator)
        if names is None or not (is_multi or len(names) == 1):
            what = "several labels" if names else "no label"
            problems.note(images.name(at), f"{entry.place} gives it {what}")
        elif file not in found:
            found[file] = at, names
        elif is_multi:
            found[file][1].extend(names)
        else:
            line, first = entries[found[file][0]].row.line, found[file][1][0]
            reason = f"{entry.place} repeats line {line}"
            if evenly_spaced(names[0]) != evenly_spaced(first):
                contested.add(file)
                reason = (
                    f"{entry.place} calls it '{names[0]}' and line {line} '{first}', so it is "
                    "left out. If both are right, give --multi-label"
                )
            problems.note(images.name(at), reason)
    _note_lookalikes(((entries[at], names) for at, names in found.values()), problems)
    kept = [pair for file, pair in found.items() if file not in contested]
    images = images.take(np.array([at for at, _ in kept], np.int64))
    if is_multi:
        return LabelledSamples.tagged(images, [names for _, names in kept])
    return LabelledSamples.named(images, [names[0] for _, names in kept])


def _note_lookalikes(labelled: Iterable[tuple[Entry, list[str]]], problems: Problems) -> None:
    """Cat and cat stay two classes, as A and a must among letters, but it is usually a slip."""
    firsts: dict[str, Entry] = {}
    for entry, names in labelled:
        for name in names:
            if name not in firsts:
                firsts.setdefault(evenly_spaced(name), entry)
    spellings: dict[str, str] = {}
    for name, entry in firsts.items():
        other = spellings.setdefault(re.sub(r"[\s_.*]", "", name.casefold()), name)
        parts = [part for part in re.split(r"\s*([\s,+/&])\s*", name) if part]
        if not name.isprintable():
            problems.note(entry.table, f"{entry.place} has the odd label {name!r}")
        elif other != name and len(name) > 2 and any(map(str.isalpha, name)):
            problems.note(entry.table, f"{entry.place} makes '{name}' a class beside '{other}'")
        elif len(parts) > 2 and all(part in firsts for part in parts[::2]):
            problems.note(
                entry.table,
                f"{entry.place} makes '{name}' a class, though it is other classes joined. If they "
                f"are several labels, give --label-separator '{parts[1]}'",
            )
