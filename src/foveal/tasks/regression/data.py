"""Recognises data with numbers, chooses its targets, and reads them."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Self

import numpy as np

from foveal.data.layouts.folders import has_class_folders
from foveal.data.layouts.labelled import UnlabelledReader
from foveal.data.layouts.reader import LayoutReader
from foveal.data.layouts.reading import Part, Rank, Reading
from foveal.data.layouts.shards import packed_readings
from foveal.data.layouts.tables import ReadRows, table_readings
from foveal.data.problems import Problems
from foveal.data.progress import with_progress
from foveal.data.reader import Evidence, Match
from foveal.data.survey.survey import Survey
from foveal.data.tables.catalog import Catalog, Table
from foveal.data.tables.columns import column_key
from foveal.errors import InputError, listing
from foveal.tasks.regression import sources
from foveal.tasks.regression.columns import choose_targets, has_label_column, is_numeric, judge
from foveal.tasks.regression.numbers import is_number, parse_column
from foveal.tasks.regression.samples import RegressionSamples
from foveal.tasks.regression.scaling import fences
from foveal.tasks.regression.sources import Cells, Sheet

_RESERVED = ("path", "error")

_Readings = Iterator[Reading[RegressionSamples]]


class RegressionReader(LayoutReader[RegressionSamples]):
    wanted: Sequence[str] = ()
    """A model's targets, which are read wherever the data has them all."""

    _kept_samples = RegressionSamples

    def detect(self, path: Path) -> Evidence:
        has_options = any(name.startswith(f"{self.spec.name}.") for name in self._fields)
        if has_options or "target" in self.config.columns:
            return Evidence(Match.CERTAIN, "settings of this task are given")
        config = self.config
        if config.multi_label is not None or config.label_separator or config.label_pattern:
            return Evidence()
        try:
            return self._judge(self.survey(path))
        except InputError:
            return Evidence()

    def read(self, path: Path, problems: Problems) -> tuple[str, Mapping[str, RegressionSamples]]:
        if not (pattern := self.options.pattern):
            return super().read(path, problems)
        fields = {"encoding": self.config.encoding, "layout": self.config.layout}
        _, splits = UnlabelledReader(self.spec, fields, self.survey(path)).read(path, problems)
        sheets = {name: sources.from_names(own.images, pattern) for name, own in splits.items()}
        names = [*dict.fromkeys(name for sheet in sheets.values() for name in sheet.cells)]
        return "numbers in file names", self._samples(sheets, names, problems)

    def readings(self, survey: Survey, catalog: Catalog, tables: list[Table]) -> _Readings:
        if not self.options.values:
            yield from table_readings(catalog, tables, self._from_tables)
            return
        file = survey.path / Path(self.options.values).expanduser()
        sheet, problems = (
            sources.from_list(survey, file, self.options.order, self.config.encoding),
            Problems(),
        )
        samples = self._samples({"train": sheet}, [*sheet.cells], problems)["train"]
        parts = {"train": Part(samples, survey.numbers_of(samples.images))}
        layout, files = "a list of numbers", {file: "train"}
        yield Reading(layout, file.name, "", (Rank.FORMAT,), parts, problems, files=files)

    def packed_readings(self, survey: Survey, splits: Sequence[str] | None) -> _Readings:
        sets = sources.find_parquet(survey, splits)

        def read(split: str, files: list[Path], own: Problems) -> dict[str, RegressionSamples]:
            sheet = sources.from_parquet(files, self.config.columns, own)
            lead = sources.first_split(next(s for s in sets.values() if files in s.values()))
            cells = sheet.cells if lead == files else sources.parquet_cells(lead)
            return self._samples({split: sheet}, self._targets(lead[0], cells), own)

        yield from packed_readings(survey, sets, "Parquet tables", Rank.PARQUET, read)

    def no_labels(
        self, survey: Survey, readings: Sequence[Reading[RegressionSamples]]
    ) -> InputError:
        if file := sources.find_list(survey):
            return InputError(
                f"{file} holds numbers, but does not say whose they are. If they follow the "
                f"images' sorted order, give --regression.values {file.name}"
            )
        refusals = (error for reading in readings for error in reading.refusals.values())
        return next(refusals, None) or InputError(
            f"{survey.path} holds no numbers. Give --data a table with a column of images and one "
            "of numbers, or read them from the files' names with --regression.pattern."
        )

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

    def _from_tables(self, read: ReadRows, problems: Problems) -> dict[str, RegressionSamples]:
        splits = read(sources.table_columns(self.config.columns))
        sheets = {name: sources.from_entries(entries) for name, entries in splits.items()}
        lead = next((name for name in ("train", *splits) if splits.get(name)), None)
        if lead is None:
            return {}
        names = self._targets(splits[lead][0].table, sheets[lead].cells)
        return self._samples(sheets, names, problems)

    def _targets(self, table: Path, cells: Cells) -> list[str]:
        names = choose_targets(cells, self._given, self.wanted)
        if empty := [name for name in names if not any(map(is_number, cells[name]))]:
            raise InputError(f"The column '{empty[0]}' of {table} is not one of numbers.")
        if not names:
            others = f", only {listing(cells)}" if cells else ""
            raise InputError(f"{table} has no column of numbers{others}.")
        return names

    def _judge(self, survey: Survey) -> Evidence:
        catalog, layout = self.catalog(survey), self.config.layout
        table = catalog.find(layout) if layout else catalog.likeliest(self.label_tables(catalog))
        has_images = table is not None and catalog.names_images(table)
        if not (has_images or layout) and sources.find_list(survey):
            return Evidence(Match.LIKELY, "the folder holds a list of numbers")
        if not (table and table.is_named) and not layout and (sets := sources.find_parquet(survey)):
            files = sources.first_split(next(iter(sets.values())))
            found = judge(sources.parquet_cells(files), self._given)
            # Parquet numbers its classes, so whole numbers there deserve no hint.
            is_likely = found.match == Match.LIKELY and not has_class_folders(survey)
            return found if is_likely else Evidence()
        if table is None or not has_images:
            return Evidence()
        cells = sources.table_cells(catalog.top(table))
        if not any(map(is_numeric, cells.values())):
            return Evidence()
        is_metadata = table.path.stem.lower() == "metadata" and not has_label_column(cells)
        is_meant = (table.is_named and not is_metadata) or layout or self.config.columns
        is_about_others = not any(catalog.around.knows(r.text("image")) for r in catalog.top(table))
        if not is_meant and (has_class_folders(survey) or is_about_others):
            return Evidence()
        # In a sorted table the first fraction may come late.
        rows = with_progress(catalog.rows(table), f"reading {table.path.name}")
        return judge(sources.table_cells(rows), self._given)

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
        if not usable:
            return {}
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
                RegressionSamples(sheet.images, part, (*names,), groups=sheet.groups),
                sheet,
                problems,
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
