"""The places that hold numbers: tables, Parquet files, file names and bare lists."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

from foveal.data.config import DataConfig
from foveal.data.directories import files_in, is_image_name, subfolders
from foveal.data.layouts.labelled import read_images
from foveal.data.layouts.parquet import read_parquet
from foveal.data.layouts.shards import find_shards
from foveal.data.limits import TABLE_BYTES, require_size
from foveal.data.problems import Problems
from foveal.data.stores.base import Images
from foveal.data.stores.files import ImageFiles
from foveal.data.stores.row_groups import open_parquet, require_column_size
from foveal.data.tables.entries import Entry, find_tables, is_named_for_labels, read_entries
from foveal.data.tables.read import Columns, Row, is_table
from foveal.errors import InputError, first_line
from foveal.files import read_text
from foveal.reporting.report_data import natural_order
from foveal.tasks.regression.numbers import is_number

Cells: TypeAlias = dict[str, list[str]]
"""Columns of text, by name."""

UNNAMED = "value"


class Sheet(NamedTuple):
    """One split, with a row for each image."""

    images: Images
    cells: Cells
    place: Callable[[int], str]
    """Names a row in a message."""


def table_columns(named: Mapping[str, str]) -> Columns:
    roles = {role: name for role, name in named.items() if role not in ("target", "label")}
    return Columns(("image",), ("split",), roles, with_others=True)


def table_cells(rows: Iterable[Row]) -> Cells:
    records = [row.others or {UNNAMED: row.text("label")} for row in rows]
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name, "") for record in records] for name in names}


def from_tables(
    tables: Mapping[Path, str], named: Mapping[str, str], problems: Problems
) -> dict[str, Sheet]:
    def sheet(entries: Sequence[Entry]) -> Sheet:
        root = entries[0].table.parent if entries else Path()
        images = ImageFiles.of(root, (entry.files["image"] for entry in entries))
        return Sheet(images, table_cells(e.row for e in entries), lambda at: entries[at].place)

    splits = read_entries(tables, table_columns(named), problems)
    return {name: sheet(entries) for name, entries in splits.items()}


def find_parquet(path: Path) -> dict[str, list[Path]]:
    """Each split's Parquet files, if they hold images and no table is named for the labels."""
    shards = find_shards(path, (".parquet",))
    if not shards or any(map(is_named_for_labels, find_tables(path))):
        return {}
    from pyarrow import ArrowException

    with suppress(ArrowException, OSError), open_parquet(next(iter(shards.values()))[0]) as opened:
        if not any("binary" in str(field.type) for field in opened.schema_arrow):
            return {}
    return shards  # A damaged file is named when it is read.


def parquet_cells(files: Sequence[Path]) -> Cells:
    """The cells of a column that holds no numbers stay empty."""
    from pyarrow import ArrowException, types

    rows: list[Row] = []
    for file in files:
        try:
            with open_parquet(file) as opened:
                schema, metadata = opened.schema_arrow, opened.metadata
                kinds = (types.is_integer, types.is_floating, types.is_decimal)
                numeric = [f.name for f in schema if any(is_kind(f.type) for is_kind in kinds)]
                for group in range(metadata.num_row_groups):
                    for name in numeric:
                        require_column_size(file, metadata, group, name, TABLE_BYTES)
                records = opened.read(numeric).to_pylist()
        except (ArrowException, OSError) as error:
            raise InputError(f"{file} is damaged: {first_line(error)}") from error
        for record in records:
            cells = {name: record.get(name) for name in schema.names}
            rows.append(
                Row(0, {}, None, {k: "" if v is None else str(v) for k, v in cells.items()})
            )
    return table_cells(rows)


def from_parquet(path: Path, named: Mapping[str, str], problems: Problems) -> dict[str, Sheet]:
    found = read_parquet(path, False, table_columns(named).named, problems)
    return {
        name: Sheet(found[name].images, parquet_cells(files), lambda _: "its row")
        for name, files in find_shards(path, (".parquet",)).items()
    }


def from_names(path: Path, pattern: str, problems: Problems) -> dict[str, Sheet]:
    expression, sheets = re.compile(pattern), {}
    groups = expression.groupindex or {
        UNNAMED + f"{n}" * (expression.groups > 1): n for n in range(1, expression.groups + 1)
    }
    for name, split in read_images(path, False, DataConfig(), problems)[1].items():
        found = [expression.search(Path(split.images.name(at)).name) for at in range(len(split))]
        cells = {
            target: [(match and match[group]) or "" for match in found]
            for target, group in groups.items()
        }
        sheets[name] = Sheet(split.images, cells, lambda _: "the pattern")
    return sheets


def from_list(folder: Path, file: str, order: str | None) -> dict[str, Sheet]:
    if not (path := folder / Path(file).expanduser()).is_file():
        raise InputError(f"{path} does not exist. Name it as it lies in the data folder.")
    names, lines = _loose_images(folder), _lines(path)
    natural = sorted(names, key=natural_order)
    if len(lines) != len(names):
        raise InputError(
            f"{path} has {len(lines)} lines, but {folder} has {len(names)} images, so they cannot "
            "be paired. Give a table with each image's name beside its number."
        )
    if order is None and natural != names:
        one, other = next(pair for pair in zip(names, natural, strict=True) if len({*pair}) > 1)
        raise InputError(
            f"The images of {folder} can be sorted in two ways. Give --regression.order text if "
            f"{one} comes before {other}, and --regression.order natural if it comes after."
        )
    images = ImageFiles.of(folder, natural if order == "natural" else names)
    return {"train": Sheet(images, {UNNAMED: lines}, lambda at: f"line {at + 1} of {path.name}")}


def find_list(folder: Path) -> Path | None:
    """A file of bare numbers in a flat folder of images that has no other table."""
    if not folder.is_dir() or subfolders(folder) or not _loose_images(folder):
        return None
    for path in find_tables(folder) or filter(is_table, (folder / n for n in files_in(folder))):
        if len(lines := _lines(path)) > 1 and all(map(is_number, lines)):
            return path
    return None


def _loose_images(folder: Path) -> list[str]:
    return [name for name in files_in(folder) if is_image_name(name)]


def _lines(path: Path) -> list[str]:
    require_size(path, TABLE_BYTES)
    return read_text(path).rstrip().splitlines()
