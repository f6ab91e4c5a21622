"""Which of the data's tables belong together, and which are likeliest to hold its labels."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from foveal.data.problems import Problems
from foveal.data.split_names import SPLIT_NAMES, SUBMISSION, split_named_in, words_of
from foveal.data.survey.annotations import opening_of
from foveal.data.survey.survey import File, Survey
from foveal.data.survey.tree import is_image_name
from foveal.data.tables.columns import IDENTIFIER, Columns, Row
from foveal.data.tables.entries import Entry, Join, read_entries
from foveal.data.tables.file_finder import Surroundings
from foveal.data.tables.headerless import SAMPLED
from foveal.data.tables.read import TABLE_SUFFIXES, read_table
from foveal.data.tables.records import mentions_an_image
from foveal.data.tables.workbook import WORKBOOK_SUFFIXES
from foveal.errors import InputError

_LONE_TABLES = ("labels", "metadata", "annotations", "data", "_classes")
_SPLIT_WORD = re.compile("|".join(sorted(SPLIT_NAMES, key=len, reverse=True)), re.IGNORECASE)
_OUTPUT = re.compile(r"(?i)pred|history|(?<![a-z])logs?(?![a-z])")
_MOST_TABLES, _MOST_JOINS_TRIED, _MOST_KEYS = 100, 12, 6


class Table(NamedTuple):
    paths: tuple[Path, ...]
    """Several if each part of the data has a table of this name."""
    name: str
    """The first one's path from the data's top, which is also the --layout that picks it."""
    split: str
    """Empty if neither its name nor its folder says."""
    is_named: bool
    """Whether its name says that it holds the labels."""

    @property
    def path(self) -> Path:
        return self.paths[0]

    @property
    def is_output(self) -> bool:
        return bool(
            _OUTPUT.search(self.path.stem) or re.search("(?i)result|output", self.path.stem)
        )

    @property
    def preference(self) -> tuple[bool | int, ...]:
        """Lowest first: train.csv, train_labels.csv, train_sizes.csv, labels.csv, and the rest."""
        stem, words = self.path.stem.lower(), words_of(self.path.stem)
        is_joint = "trainval" in words or {"train", "val"} <= {*words}
        says = (self.is_named, not self.is_output, bool(self.split), not is_joint)
        likes = (stem in SPLIT_NAMES, "label" in stem, stem != "metadata")
        kinds = (".csv", ".tsv", ".jsonl", ".ndjson", ".txt", ".lst")
        suffix = self.path.suffix.lower()
        kind = kinds.index(suffix) if suffix in kinds else len(kinds)
        return *(not each for each in (*says, *likes)), self.name.count("/"), kind


class Catalog:
    """The tables of a survey, each looked into once."""

    def __init__(
        self, survey: Survey, encoding: str | None = None, image: str | None = None
    ) -> None:
        """`image` is the user's name for the column of images."""
        self.survey, self.around = survey, Surroundings(survey)
        self.named = {"image": image} if image else {}
        self._columns = Columns(("image",), ("split",), self.named, True, encoding)
        self._tops: dict[tuple[Path, str | None], list[Row]] = {}

    @cached_property
    def tables(self) -> list[Table]:
        """Best first. A submission's made-up labels are never among them."""
        if self.survey.is_file:
            files = self.survey.files(TABLE_SUFFIXES)
            return [Table((file.path,), file.path.name, "", True) for file in files]
        parts: dict[object, list[File]] = {}
        for file in self.survey.files(TABLE_SUFFIXES):
            key = (file.path.name, file.folder.parent) if _is_one_of(file, 2) else file.path
            parts.setdefault(key, []).append(file)
        # Each class folder may hold a file of its own, about something else.
        tables = [
            _table_of(files)
            for files in parts.values()
            if len(files) > 1 or not _is_one_of(files[0], 3) or is_named_for_labels(files[0].path)
        ]
        tables.sort(key=lambda table: (table.preference, len(table.name)))
        return [table for table in tables if table.split != SUBMISSION][:_MOST_TABLES]

    def find(self, name: str) -> Table | None:
        """The table with this path, or else with this name."""
        name = name.replace("\\", "/")
        exact = (table for table in self.tables if name in (table.name, table.path.as_posix()))
        return next(chain(exact, (table for table in self.tables if name == table.path.name)), None)

    def likeliest(self, among: list[Table]) -> Table | None:
        """The best of these that could hold the labels, for training if there is one."""
        tables = [table for table in among if table.is_named or self.names_images(table)]
        return min(tables, key=lambda table: table.split not in ("", "train"), default=None)

    def family(self, lead: Table, among: list[Table]) -> list[Table]:
        """This table, and for each held-out split the one that goes with it."""
        family = [lead]
        for table in sorted(among, key=lambda table: _pattern(table) != _pattern(lead)):
            is_kin = table.is_named or _pattern(table) == _pattern(lead)
            if is_kin and table.split not in ("", "train", *(each.split for each in family)):
                family.append(table)
        return family

    def read(
        self, family: list[Table], columns: Columns, problems: Problems
    ) -> dict[str, list[Entry]]:
        splits = {path: table.split for table in family for path in table.paths}
        joins = {table.path: join for table in family if (join := self.join_of(table))}
        columns = columns._replace(encoding=self._columns.encoding)
        return read_entries(splits, columns, problems, self.around, joins)

    def rows(self, table: Table) -> Iterator[Row]:
        """With every column besides the image and the split among the others."""
        join = self.join_of(table)
        columns = self._columns.naming(image=join.column) if join and join.column else self._columns
        return read_table(table.path, columns, self.around.knows)

    def top(self, table: Table) -> list[Row]:
        """Its first rows. Empty if it has no column of images."""
        return self._top(table.path, (join := self.join_of(table)) and join.column)

    def header(self, table: Table) -> list[str]:
        """The names of its columns besides the image and the split."""
        return next(([*row.others] for row in self.top(table) if row.others), [])

    def names_images(self, table: Table) -> bool:
        """Whether it is about the data's images, or would be if they were there."""
        if not (cells := [row.text("image") for row in self.top(table) if not row.fault]):
            is_sealed = table.path.suffix.lower() in WORKBOOK_SUFFIXES
            return is_sealed or mentions_an_image(opening_of(table.path).decode("latin-1"))
        known = sum(is_image_name(cell) or self.around.identifies(cell) for cell in cells)
        return 10 * known >= len(cells) or self.join_of(table) is not None

    def join_of(self, table: Table) -> Join | None:
        return self._joins.get(table.path)

    @cached_property
    def _joins(self) -> dict[Path, Join]:
        """Tables that name no file, but the ids that another table gives to files."""
        joins: dict[Path, Join] = {}
        sources = [table.path for table in self.tables if self._has_files(table.path)]
        others = [table.path for table in self.tables if table.path not in sources]
        keys = (
            (source, key)
            for source in (sources if others else ())
            for key in [*filter(IDENTIFIER.search, self._top(source, None)[0].others or ())][
                :_MOST_KEYS
            ]
        )
        # Each try reads every other table, and all of the source.
        for source, key in islice(keys, _MOST_JOINS_TRIED):
            ids: dict[str, list[str]] | None = None
            for path in (path for path in others if path not in joins):
                column = key if self._top(path, key) else None
                if cells := [row.text("image") for row in self._top(path, column)]:
                    ids = self._ids(source, key) if ids is None else ids
                    are_known = 10 * sum(cell in ids for cell in cells) >= 9 * len(cells)
                    if are_known and self._is_about(path, column, len(ids)):
                        joins[path] = Join(source, column, ids)
        return joins

    def _is_about(self, path: Path, column: str | None, images: int) -> bool:
        """Whether it has rows for a split or most images. A list of classes counts from 1 too."""
        columns = self._columns.naming(image=column) if column else self._columns
        with suppress(InputError):
            rows = islice(read_table(path, columns, self.around.knows), images)
            return bool(split_named_in(path.stem)) or 2 * sum(1 for _ in rows) > images
        return False

    def _has_files(self, path: Path) -> bool:
        cells = [row.text("image") for row in self._top(path, None)]
        is_file = (is_image_name(c) or (not c.isdigit() and self.around.knows(c)) for c in cells)
        return len(self.tables) > 1 and 2 * sum(is_file) > len(cells)

    def _ids(self, source: Path, key: str) -> dict[str, list[str]]:
        ids: dict[str, list[str]] = {}
        with suppress(InputError):
            splits = read_entries({source: ""}, self._columns, Problems(), self.around)
            for entry in (entry for entries in splits.values() for entry in entries):
                own = ids.setdefault((entry.row.others or {}).get(key, ""), [])
                own.append(entry.files["image"])
        return ids

    def _top(self, path: Path, image: str | None) -> list[Row]:
        if (path, image) not in self._tops:
            columns = self._columns._replace(named={"image": image}) if image else self._columns
            self._tops[path, image] = []
            with suppress(InputError):
                for row in islice(read_table(path, columns, self.around.knows), SAMPLED):
                    self._tops[path, image] += [row] * bool(row.cells)
        return self._tops[path, image]


def find_tables(path: Path) -> dict[Path, str]:
    """The table itself, or a folder's likeliest, each with the split of rows that name none."""
    catalog = Catalog(Survey(path))
    lead = catalog.likeliest(catalog.tables)
    family = catalog.family(lead, catalog.tables) if lead else []
    return {path: table.split or "train" for table in family for path in table.paths}


def is_named_for_labels(table: Path) -> bool:
    stem = table.stem.lower()
    is_lone = stem in _LONE_TABLES and (table.suffix.lower() != ".txt" or stem == "labels")
    return (is_lone or split_named_in(table.stem) is not None) and not _OUTPUT.search(stem)


def _table_of(files: list[File]) -> Table:
    path, folder = files[0]
    split = split_named_in(path.stem) or folder.within or ""
    paths = tuple(file.path for file in files)
    return Table(paths, folder.prefix + path.name, split, is_named_for_labels(path))


def _is_one_of(file: File, least: int) -> bool:
    """Whether its folder is one of at least so many, side by side, that hold images."""
    if file.folder.parent is None or file.folder.end == file.folder.start or file.folder.split:
        return False
    filled = (folder for folder in file.folder.parent.folders if folder.end > folder.start)
    return len([*islice(filled, least)]) == least


def _pattern(table: Table) -> str:
    return _SPLIT_WORD.sub("*", table.name)
