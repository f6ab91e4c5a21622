"""Recognises data with numbers, chooses its targets, and reads them."""

from collections.abc import Mapping, Sequence
from copy import copy
from itertools import chain, islice
from pathlib import Path
from typing import Self

import numpy as np

from foveal.data.directories import is_image_name, subfolders
from foveal.data.problems import Problems
from foveal.data.progress import with_progress
from foveal.data.reader import Evidence, Match, Reader
from foveal.data.split_names import SPLIT_NAMES
from foveal.data.tables.entries import FILE_ROLES, find_tables, is_named_for_labels
from foveal.data.tables.file_finder import FileFinder
from foveal.data.tables.read import Row, column_key, read_table
from foveal.errors import InputError, listing
from foveal.tasks.regression import sources
from foveal.tasks.regression.columns import choose_targets, has_label_column, is_numeric, judge
from foveal.tasks.regression.numbers import is_number, parse_column
from foveal.tasks.regression.samples import RegressionSamples
from foveal.tasks.regression.scaling import fences
from foveal.tasks.regression.sources import Cells, Sheet

_RESERVED = ("path", "error")
_FIRST_ROWS = 200


class RegressionReader(Reader[RegressionSamples]):
    wanted: Sequence[str] = ()
    """A model's targets, which are read wherever the data has them all."""

    def detect(self, path: Path) -> Evidence:
        has_options = any(name.startswith(f"{self.spec.name}.") for name in self._fields)
        if has_options or "target" in self.config.columns:
            return Evidence(Match.CERTAIN, "its options are given")
        if self.config.multi_label is not None or self.config.label_separator:
            return Evidence()
        try:
            if sources.find_list(path):
                return Evidence(Match.LIKELY, "the folder holds a list of numbers")
            return self._judge(path)
        except InputError:
            return Evidence()

    def read(self, path: Path, problems: Problems) -> tuple[str, Mapping[str, RegressionSamples]]:
        layout, sheets = self._sheets(path, problems)
        train = next(
            (sheets[n] for n in ("train", *sheets) if n in sheets and sheets[n].cells), None
        )
        if train is None:
            return layout, {}
        names = [*train.cells]
        if "table" in layout:
            names = choose_targets(train.cells, self._given, self.wanted)
            if empty := [n for n in names if not any(map(is_number, train.cells[n]))]:
                raise InputError(f"The column '{empty[0]}' of {path} is not one of numbers.")
        if not names:
            raise InputError(f"{path} has no column of numbers, only {listing(train.cells)}.")
        return layout, self._samples(sheets, names, problems)

    def require_trainable(self, data: str, train: RegressionSamples) -> None:
        for name, column in zip(train.names, train.targets.T, strict=True):
            if name in _RESERVED:
                raise InputError(f"Predictions have a column '{name}' already. Rename the target.")
            if np.ptp(column) == 0:
                raise InputError(
                    f"Every training image of {data} has {column[0]:g} as its {name}, so there is "
                    "nothing to learn. Choose the targets with --columns target=NAME."
                )

    def check(self, usable: Mapping[str, RegressionSamples], problems: Problems) -> None:
        if not usable.get("train"):
            return
        low, high = fences(usable["train"].targets)
        for split in usable.values():
            for at, column in np.argwhere((split.targets < low) | (split.targets > high)):
                name, value = split.names[column], split.targets[at, column]
                problems.note(split.images.name(at), f"its {name}, {value:g}, is far from the rest")

    def like(self, train: RegressionSamples) -> Self:
        return self.wanting(train.names)

    def align(self, val: RegressionSamples, train: RegressionSamples) -> RegressionSamples:
        return val.matched_to(train.names)

    def wanting(self, names: Sequence[str]) -> Self:
        reader = copy(self)
        reader.wanted = names
        return reader

    def _sheets(self, path: Path, problems: Problems) -> tuple[str, dict[str, Sheet]]:
        options, named = self.options, self.config.columns
        if options.pattern:
            return "numbers in file names", sources.from_names(path, options.pattern, problems)
        if options.values:
            return "a list of numbers", sources.from_list(path, options.values, options.order)
        if file := sources.find_list(path):
            raise InputError(
                f"{file} holds numbers, but does not say whose they are. If they follow the "
                f"images' sorted order, give --regression.values {file.name}"
            )
        if sources.find_parquet(path):
            return "Parquet tables", sources.from_parquet(path, named, problems)
        if tables := find_tables(path):
            return "a table", sources.from_tables(tables, named, problems)
        raise InputError(
            f"{path} holds no numbers. Give --data a table with a column of images and one of "
            "numbers, or read them from the files' names with --regression.pattern."
        )

    def _judge(self, path: Path) -> Evidence:
        if shards := sources.find_parquet(path):
            found = judge(sources.parquet_cells(next(iter(shards.values()))), self._given)
            # Parquet numbers its classes, so whole numbers there deserve no hint.
            is_likely = found.match == Match.LIKELY and not _has_class_folders(path, path)
            return found if is_likely else Evidence()
        if not (tables := find_tables(path)):
            return Evidence()
        table = next((table for table in tables if tables[table] == "train"), next(iter(tables)))
        rows = read_table(table, sources.table_columns(self.config.columns))
        first = list(islice(rows, _FIRST_ROWS))
        cells = sources.table_cells(first)
        if not any(map(is_numeric, cells.values())):
            return Evidence()
        if path != table and not self.config.columns and _is_stray(path, table, first, cells):
            return Evidence()
        # In a sorted table the first fraction may come late.
        rest = with_progress(rows, f"reading {table.name}")
        return judge(sources.table_cells(chain(first, rest)), self._given)

    @property
    def _given(self) -> str | None:
        return self.config.columns.get("target") or self.config.columns.get("label")

    def _samples(
        self, sheets: Mapping[str, Sheet], names: Sequence[str], problems: Problems
    ) -> dict[str, RegressionSamples]:
        usable = {}
        for split, found in sheets.items():
            # Each table may spell the names in its own way.
            by_key = {column_key(name): cells for name, cells in found.cells.items()}
            cells = {n: by_key[column_key(n)] for n in names if column_key(n) in by_key}
            sheet = found._replace(cells=cells | found.cells)
            lacking = [name for name in names if len(sheet.images) and name not in sheet.cells]
            if lacking and split != "test":
                raise InputError(f"The {split} split has no column '{lacking[0]}'.")
            if lacking:  # Competitions ship an unlabelled test table.
                problems.note(sheet.images.name(0), "the test split has no targets and is left out")
            else:
                usable[split] = sheet
        # The splits are parsed together, so that they agree on the decimal mark.
        columns = (
            parse_column(
                name,
                [cell for sheet in usable.values() for cell in sheet.cells.get(name, ())],
                self.options.decimal,
            )
            for name in names
        )
        ends = np.cumsum([len(sheet.images) for sheet in usable.values()])
        parts = np.split(np.stack([*columns], 1), ends[:-1])
        return {
            split: _without_bad_rows(
                RegressionSamples(sheet.images, part, (*names,)), sheet, problems
            )
            for (split, sheet), part in zip(usable.items(), parts, strict=True)
        }


def _without_bad_rows(
    samples: RegressionSamples, sheet: Sheet, problems: Problems
) -> RegressionSamples:
    firsts: dict[str, int] = {}
    is_kept = ~np.isnan(samples.targets).any(1)
    for at, row in enumerate(samples.targets):
        path, place = samples.images.name(at), sheet.place(at)
        if not is_kept[at]:
            name = samples.names[np.isnan(row).argmax()]
            cell = sheet.cells[name][at]
            what = f"'{cell[:40]}' as its {name}, which is not a number" if cell else f"no {name}"
            problems.note(path, f"{place} gives it {what}")
        elif (first := firsts.setdefault(path, at)) != at:
            is_kept[at] = False
            if (row == samples.targets[first]).all():
                problems.note(path, f"{place} repeats {sheet.place(first)}")
            else:
                is_kept[first] = False
                problems.note(path, f"{place} and {sheet.place(first)} differ, so it is left out")
    return samples.take(np.flatnonzero(is_kept))


def _is_stray(path: Path, table: Path, rows: Sequence[Row], cells: Cells) -> bool:
    """Whether a table in the data folder is about something other than the images' targets."""
    names = [row.text("image") for row in rows]
    finder = FileFinder(table, names, ("train", *FILE_ROLES["image"]))
    is_metadata = table.stem.lower() == "metadata" and not has_label_column(cells)
    if is_named_for_labels(table) and not is_metadata:
        return not any(is_image_name(name) or finder.find(name) for name in names)
    return not any(map(finder.find, names)) or _has_class_folders(path, table.parent)


def _has_class_folders(path: Path, beside: Path) -> bool:
    if not path.is_dir():
        return False
    roots = [beside, *(path / name for name in subfolders(path) if name.lower() in SPLIT_NAMES)]
    return any(len({n.lower() for n in subfolders(r)} - SPLIT_NAMES.keys()) > 1 for r in roots)
