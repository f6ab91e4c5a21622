"""Recognises data with numbers, chooses its targets, and reads them."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from itertools import chain, islice
from pathlib import Path
from typing import Self

import numpy as np

from foveal.data.directories import subfolders
from foveal.data.layouts.shards import find_shards
from foveal.data.problems import Problems
from foveal.data.progress import with_progress
from foveal.data.reader import Evidence, Match, Reader
from foveal.data.split_names import SPLIT_NAMES
from foveal.data.tables.entries import find_tables, is_named_for_labels
from foveal.data.tables.read import USUAL_NAMES, column_key, read_table
from foveal.errors import InputError, listing, suggestion
from foveal.tasks.regression import sources
from foveal.tasks.regression.numbers import is_number, parse_column, parse_number
from foveal.tasks.regression.samples import RegressionSamples
from foveal.tasks.regression.sources import Cells, Sheet

_LABELS = ("finelabel", *USUAL_NAMES["label"].split())
_NUMBERINGS = ("id", "index", "unnamed0", "fold", "kfold")
_RESERVED = ("path", "error")
_FIRST_ROWS = 200


class RegressionReader(Reader[RegressionSamples]):
    wanted: Sequence[str] = ()
    """A model's targets, which are read wherever the data has them all."""

    def detect(self, path: Path) -> Evidence:
        if self.options.model_dump(exclude_none=True) or "target" in self.config.columns:
            return Evidence(Match.CERTAIN, "the targets are named as numbers")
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
        names = self._choose(train.cells) if "table" in layout else [*train.cells]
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
        if find_shards(path, (".parquet",)):
            return "Parquet tables", sources.from_parquet(path, named, problems)
        if tables := find_tables(path):
            return "a table", sources.from_tables(tables, named, problems)
        raise InputError(
            f"{path} holds no numbers. Give --data a table with a column of images and one of "
            "numbers, or read them from the files' names with --regression.pattern."
        )

    def _choose(self, cells: Cells) -> list[str]:
        """The named columns, else the model's, else the label column, else all with numbers."""
        keys = {column_key(name): name for name in cells}
        if given := self.config.columns.get("target") or self.config.columns.get("label"):
            names = [given] if given in cells else [name.strip() for name in given.split(",")]
            for name in names:
                if column_key(name) not in keys:
                    hint = suggestion(name, cells) or f" It has {listing(cells, 12)}."
                    raise InputError(f"The table has no column '{name}'.{hint}")
            return [*dict.fromkeys(keys[column_key(name)] for name in names)]
        if self.wanted and all(column_key(name) in keys for name in self.wanted):
            return [keys[column_key(name)] for name in self.wanted]
        numeric = [n for n in cells if _is_numeric(cells[n]) and column_key(n) not in _NUMBERINGS]
        label = _label_column(cells)
        return [label] if label in numeric else numeric

    def _judge(self, path: Path) -> Evidence:
        """Whatever the labels' reader makes sense of stays with it, unless it holds fractions."""
        shards, tables = find_shards(path, (".parquet",)), find_tables(path)
        if shards:
            cells = sources.parquet_cells(next(iter(shards.values())))
        elif table := next((t for t in tables if tables[t] == "train"), next(iter(tables), None)):
            rows = read_table(table, sources.table_columns(self.config.columns))
            first = list(islice(rows, _FIRST_ROWS))
            cells = sources.table_cells(first)
            if self._is_beside_classes(path, table, cells) or not self._choose(cells):
                return Evidence()
            # In a sorted table the first fraction may come late.
            cells = sources.table_cells(chain(first, with_progress(rows, f"reading {table.name}")))
        else:
            return Evidence()
        names = self._choose(cells)
        if not (names and all(_is_numeric(cells[name]) for name in names)):
            return Evidence()
        reason = f"there are numbers in {listing(names)}"
        if "label" not in self.config.columns and _label_column(cells) not in (None, *names):
            return Evidence(Match.ON_REQUEST, reason)
        spellings = {cell for name in names for cell in cells[name] if is_number(cell)}
        distinct = {parse_number(cell, max(".,", key=cell.rfind)) for cell in spellings}
        has_fractions = any(value % 1 > 0 for value in distinct)
        # Several columns of 0 and 1 are labels, and so is one with a usual name and whole numbers.
        are_amounts = len(names) > 1 and len(distinct) > 2 and not _label_column(cells)
        if has_fractions or are_amounts:
            return Evidence(Match.LIKELY, reason)
        is_offered = len(distinct) > 2 and not shards
        return Evidence(Match.ON_REQUEST, "they are whole numbers") if is_offered else Evidence()

    def _is_beside_classes(self, path: Path, table: Path, cells: Cells) -> bool:
        """Class folders outrank a stray table, and metadata with no label column."""
        is_metadata = table.stem.lower() == "metadata" and not _label_column(cells)
        if path == table or self.config.columns or (is_named_for_labels(table) and not is_metadata):
            return False
        roots = [table.parent, *(path / n for n in subfolders(path) if n.lower() in SPLIT_NAMES)]
        return any(len({n.lower() for n in subfolders(r)} - SPLIT_NAMES.keys()) > 1 for r in roots)

    def _samples(
        self, sheets: Mapping[str, Sheet], names: Sequence[str], problems: Problems
    ) -> dict[str, RegressionSamples]:
        usable = {}
        for split, sheet in sheets.items():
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


def _label_column(names: Iterable[str]) -> str | None:
    keys = {column_key(name): name for name in names}
    if "x" in keys:  # Beside it, "y" is a coordinate.
        keys.pop("y", None)
    return next((keys[key] for key in _LABELS if key in keys), None)


def _is_numeric(cells: Iterable[str]) -> bool:
    """Most of its first filled cells are numbers."""
    filled = list(islice(filter(None, cells), _FIRST_ROWS))
    return 2 * sum(map(is_number, filled)) > len(filled)
