"""Tables of images and their targets, whatever the task makes of the cells."""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from foveal.data.layouts.reading import Part, Rank, Reading, S
from foveal.data.names import normal_name
from foveal.data.problems import Problems
from foveal.data.samples import Groups
from foveal.data.stores.files import ImageFiles
from foveal.data.survey.survey import Survey
from foveal.data.survey.tree import Tree
from foveal.data.tables.catalog import Catalog, Table
from foveal.data.tables.columns import Columns, column_for, column_key
from foveal.data.tables.entries import Entry, images_of
from foveal.data.tables.headerless import LONE_FIELD
from foveal.errors import InputError

ReadRows: TypeAlias = Callable[[Columns], dict[str, list[Entry]]]
"""Reads the tables that belong together, for the roles that a task wants."""

_SHAPES = re.compile(r"[xy](min|max|[012]|center)|bbox.*|left|top|encodedpixels|rle|mask.*|[45]")


def flag_of(table: Table) -> str:
    return f"--layout {shlex.quote(table.name)}"


def table_readings(
    catalog: Catalog,
    tables: Sequence[Table],
    make: Callable[[ReadRows, Problems], Mapping[str, S]],
    layout: str = "a table",
    one_row_each: bool = True,
) -> Iterator[Reading[S]]:
    """One for each training table with its kin, and one for each held-out table alone.

    Args:
        one_row_each: Whether a table with shapes, and many rows to an image, is refused.
    """
    tables = [table for table in tables if table.is_named or catalog.names_images(table)]
    for lead in sorted(tables, key=lambda table: table.split not in ("", "train")):
        family = catalog.family(lead, tables) if lead.split in ("", "train") else [lead]
        yield _read(catalog, family, make, layout, one_row_each)


def _read(
    catalog: Catalog,
    family: list[Table],
    make: Callable[[ReadRows, Problems], Mapping[str, S]],
    layout: str,
    one_row_each: bool,
) -> Reading[S]:
    lead, survey = family[0], catalog.survey
    rank = (Rank.NAMED_TABLE if lead.is_named else Rank.OTHER_TABLE, *lead.preference)
    reading = Reading[S](layout, lead.name, flag_of(lead), rank, is_weak=lead.is_output)
    for table in family:
        sources = [join.source] if (join := catalog.join_of(table)) else []
        reading.files |= dict.fromkeys([*sources, *table.paths], table.split or "train")
    entries: dict[str, list[Entry]] = {}
    group: list[str] = []

    def read(columns: Columns) -> dict[str, list[Entry]]:
        nonlocal entries, group
        group = [columns.named["group"]] if "group" in columns.named else []
        columns = columns._replace(optional=(*columns.optional, "group"))
        entries = catalog.read(family, columns, reading.problems)
        if one_row_each:
            _refuse_shapes(catalog, lead, entries)
        return entries

    try:
        splits = make(read, reading.problems)
    except InputError as refusal:
        reading.refusals[lead.split or "train"] = refusal
        is_aside = lead.path.stem.lower() == "metadata" or not catalog.names_images(lead)
        reading.is_weak |= is_aside and not survey.is_file
        return reading
    if lead.is_output and not survey.is_file:
        reading.problems.tell(lead.path, "it gives the labels, though it is named like an output")
    header = catalog.header(lead)
    reading.is_guess = not (lead.is_named or column_for("label", header) or LONE_FIELD in header)
    reading.is_weak |= bool(shape_columns(header)) and not lead.is_named
    column = group[0] if group else column_for("group", header)
    for name, samples in splits.items():
        if column and len(samples):
            samples = _in_groups(samples, entries[name], column, is_given=bool(group))
        reading.parts[name] = Part(samples, survey.numbers_of(samples.images))
    masks = [e for own in entries.values() for e in own if "mask" in e.files]
    reading.masks = survey.numbers_of(images_of(masks, "mask")) if masks else reading.masks
    reading.is_final = any("split" in own[0].row.cells for own in entries.values() if own)
    reading.has_splits = reading.is_final or lead.split == "train"
    if survey.is_file and not reading.is_final:
        _heed_folders(survey, reading)
    return reading


def _in_groups(samples: S, entries: Sequence[Entry], column: str, is_given: bool) -> S:
    assert isinstance(samples.images, ImageFiles)
    cells = (normal_name(entry.row.text("group")) for entry in entries)
    groups = dict(zip(images_of(entries).paths, cells, strict=True))
    names = [groups.get(path, "") for path in samples.images.paths]
    return samples.in_groups(Groups.of(f"the column {column}", names, is_given))


def _heed_folders(survey: Survey, reading: Reading[S]) -> None:
    """A table that was given alone may still list a train folder and a test folder."""
    if (train := reading.train) and isinstance(images := train.samples.images, ImageFiles):
        paths = [path.replace("\\", "/") for path in images.paths]
        order = sorted(range(len(paths)), key=paths.__getitem__)
        splits = Tree.of_paths(images.root, [paths[at] for at in order]).splits
        held = {s: train.numbers[np.take(order, own)] for s, own in splits.items() if s != "train"}
        if sum(map(len, held.values())) < len(paths):
            reading.hold_out(held, "of lying in a {} folder")


def shape_columns(header: Sequence[str]) -> list[str]:
    return [name for name in header if _SHAPES.fullmatch(column_key(name))]


def _refuse_shapes(catalog: Catalog, table: Table, splits: Mapping[str, list[Entry]]) -> None:
    if shapes := shape_columns(catalog.header(table)):
        rows = Counter(entry.files["image"] for entries in splits.values() for entry in entries)
        if 10 * sum(count > 1 for count in rows.values()) > len(rows):
            raise InputError(
                f"{table.path} holds boxes or masks ({', '.join(shapes)}), several to an image, "
                "and no class for each image. Boxes take --task detection."
            )
