"""The places that hold numbers: tables, Parquet files, file names and bare lists."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

from foveal.data.layouts.parquet import read_parquet
from foveal.data.layouts.shards import Shards, find_shards
from foveal.data.limits import TABLE_BYTES, require_size
from foveal.data.problems import Problems
from foveal.data.samples import Groups
from foveal.data.stores.base import Images
from foveal.data.stores.files import ImageFiles
from foveal.data.stores.row_groups import open_parquet, require_column_size
from foveal.data.survey.survey import Survey
from foveal.data.tables.columns import Columns, Row
from foveal.data.tables.entries import Entry, images_of
from foveal.data.tables.headerless import LONE_FIELD
from foveal.errors import InputError, first_line
from foveal.files import read_text
from foveal.reporting.report_data import natural_order
from foveal.tasks.regression.numbers import is_number

Cells: TypeAlias = dict[str, list[str]]
"""Columns of text, by name."""


class Sheet(NamedTuple):
    """One split, with a row for each image."""

    images: Images
    cells: Cells
    place: Callable[[int], str]
    """Names a row in a message."""
    groups: Groups | None = None


def table_columns(named: Mapping[str, str]) -> Columns:
    roles = {role: name for role, name in named.items() if role not in ("target", "label")}
    return Columns(("image",), ("split",), roles, with_others=True)


def table_cells(rows: Iterable[Row]) -> Cells:
    records = [row.others or {} for row in rows]
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name, "") for record in records] for name in names}


def from_entries(entries: Sequence[Entry]) -> Sheet:
    cells = table_cells(entry.row for entry in entries)
    return Sheet(images_of(entries), cells, lambda at: entries[at].place)


def find_parquet(survey: Survey, splits: Sequence[str] | None = None) -> dict[Path, Shards]:
    """The sets of Parquet files that hold images."""
    sets = find_shards(survey, (".parquet",), splits)
    return {folder: own for folder, own in sets.items() if _holds_images(first_split(own)[0])}


def first_split(shards: Shards) -> list[Path]:
    return shards.get("train") or next(iter(shards.values()))


def _holds_images(file: Path) -> bool:
    from pyarrow import ArrowException

    with suppress(ArrowException, OSError), open_parquet(file) as opened:
        return any("binary" in str(field.type) for field in opened.schema_arrow)
    return True  # A damaged file is named when it is read.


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


def from_parquet(files: Sequence[Path], named: Mapping[str, str], problems: Problems) -> Sheet:
    found = read_parquet(files, False, table_columns(named).named, problems)
    return Sheet(found.images, parquet_cells(files), lambda _: "its row", found.groups)


def from_names(images: Images, pattern: str) -> Sheet:
    """Each of the pattern's groups is a target, but for one that is named "group"."""
    expression = re.compile(pattern)
    numbered = [
        n for n in range(1, expression.groups + 1) if n != expression.groupindex.get("group")
    ]
    targets = {name: n for name, n in expression.groupindex.items() if name != "group"} or {
        LONE_FIELD + f"{at}" * (len(numbered) > 1): n for at, n in enumerate(numbered, 1)
    }
    found = [expression.search(Path(images.name(at)).name) for at in range(len(images))]

    def column(group: int | str) -> list[str]:
        return [(match and match[group]) or "" for match in found]

    has_groups = "group" in expression.groupindex
    groups = Groups.of("the file names", column("group"), is_given=True) if has_groups else None
    cells = {name: column(number) for name, number in targets.items()}
    return Sheet(images, cells, lambda _: "the pattern", groups)


def from_list(survey: Survey, path: Path, order: str | None, encoding: str | None) -> Sheet:
    survey.consulted.add(str(path))
    if not path.is_file():
        raise InputError(f"{path} does not exist. Name it as it lies in the data folder.")
    folder, tree = survey.path, survey.tree
    names, lines = [*tree.paths.take(tree.loose(tree.top))], _lines(path, encoding)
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
    return Sheet(images, {LONE_FIELD: lines}, lambda at: f"line {at + 1} of {path.name}")


def find_list(survey: Survey) -> Path | None:
    """A file of bare numbers in a flat folder of images."""
    if survey.is_file or survey.tree.top.folders or not len(survey.tree):
        return None
    for path, _ in survey.files((".txt", ".csv", ".tsv")):
        if len(lines := _lines(path)) > 1 and all(map(is_number, lines)):
            return path
    return None


def _lines(path: Path, encoding: str | None = None) -> list[str]:
    require_size(path, TABLE_BYTES)
    return read_text(path, encoding).rstrip().splitlines()
