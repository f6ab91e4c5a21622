"""Tables that say only which images are in which split, and leave the labels to another layout."""

import re
from collections import Counter
from collections.abc import Sequence, Set
from contextlib import suppress
from typing import Any

import numpy as np

from foveal.data.layouts.choice import ambiguous
from foveal.data.layouts.reading import Reading
from foveal.data.layouts.tables import flag_of
from foveal.data.limits import TABLE_BYTES, require_size
from foveal.data.problems import Problems
from foveal.data.split_names import SPLIT_NAMES, split_named_in, words_of
from foveal.data.stores.base import Indices
from foveal.data.tables.catalog import Catalog, Table
from foveal.data.tables.columns import IDENTIFIER, Columns, Row, column_for, column_key
from foveal.data.tables.entries import Entry, images_of
from foveal.data.tables.file_finder import FileFinder
from foveal.data.tables.headerless import LONE_FIELD
from foveal.errors import InputError
from foveal.files import read_text

_CODES = {"0": "0", "1": "1", "2": "2", "0.0": "0", "1.0": "1", "false": "0", "true": "1"}
_QUOTED = re.compile(r'"([^"\n]{0,4096})"')
_FEWEST_NUMBERED = 6
_ROLE = "split"
"""Stands for the column that has a usual name for splits, whichever that is."""


def is_split_list(catalog: Catalog, table: Table) -> bool:
    """Whether it holds nothing that could be a label."""
    if catalog.survey.is_file or not (rows := catalog.top(table)):
        return False
    others = [name for name in rows[0].others or () if not _is_identifier(rows, name)]
    if others and not _is_numbering(rows, others):
        return others == [_split_column(table, rows)]
    return bool(table.split or "split" in rows[0].cells) and catalog.names_images(table)


def find_lists(
    catalog: Catalog, best: Reading[Any], readings: Sequence[Reading[Any]], labels: Set[str]
) -> list[Table]:
    """The tables that say which images are held out. `labels` are columns that don't, by key."""
    labelled = {path for r in readings for path, split in r.files.items() if split in r.parts}
    lists, others = [], []
    for table in (table for table in catalog.tables if catalog.top(table) and not table.is_output):
        column = _split_column(table, catalog.top(table))
        if column and column_key(column) in labels:
            continue
        # A held-out table whose labels are of no use still names its images.
        is_unused = table.path not in labelled or table.split not in best.parts
        if is_split_list(catalog, table) or (table.split in ("val", "test") and is_unused):
            lists += [table] * (table.path not in best.files or table.split not in best.parts)
        elif column and (table.path in best.files or len(best.parts) == 1):
            others.append(table)
    has_lead = any(
        table.split in ("", "train") and is_split_list(catalog, table) for table in lists
    )
    return lists if has_lead else others + lists


def apply_lists(
    best: Reading[Any], catalog: Catalog, lists: Sequence[Table], flag: str | None
) -> None:
    """Divide the training images as the lists say."""
    if (train := best.train) is None or best.is_final:
        return
    # Lists for a split that has a folder of its own can be long, and say nothing new.
    in_folder = np.isin(train.numbers, catalog.survey.tree.splits.get("train", ()))
    if in_folder.all() and best.has_splits:
        lists = [
            table
            for table in lists
            if _split_column(table, catalog.top(table))
            or not (best.files or table.split == "train")
        ]
    leads = [table for table in lists if table.split in ("", "train")] or list(lists)
    leads = [table for table in leads if flag_of(table) == flag] or leads
    chosen: dict[Table, tuple[list[Table], dict[str, Indices], Problems]] = {}
    for lead in leads:
        if chosen and lead.preference != next(iter(chosen)).preference:
            break
        family, problems = catalog.family(lead, list(lists)), Problems()
        splits = _read(catalog, family, problems)
        is_new = not any(_are_equal(splits, other) for _, other, _ in chosen.values())
        held = {name: np.isin(train.numbers, own) for name, own in splits.items()}
        # blood_test.csv, about every image, is no test split.
        is_aside = (
            lead.split in held.keys() - {"train"}
            and held[lead.split].all()
            and not is_split_list(catalog, lead)
        )
        if is_new and not is_aside and any(map(np.any, held.values())):
            chosen[lead] = family, splits, problems
    if len(chosen) > 1 and next(iter(chosen)).split in ("", "train"):
        raise ambiguous(catalog.survey, {f"the split of {t.name}": flag_of(t) for t in chosen})
    if any(lead.path not in best.files for lead in chosen):
        best.layout += ", split by lists"
    for lead, (family, splits, problems) in chosen.items():
        best.hold_out(splits, "a list puts it in {}")
        is_whole = "train" in splits and is_split_list(catalog, lead)
        if is_whole and not best.has_splits and (rest := best.train):
            best.parts["train"] = rest.where(np.isin(rest.numbers, splits["train"]))
            best.source += f" and {lead.name}"
        for table in family:
            sources = [join.source] if (join := catalog.join_of(table)) else []
            best.files = dict.fromkeys([*sources, *table.paths], table.split) | best.files
        best.problems += problems


def apply_json_lists(best: Reading[Any], catalog: Catalog) -> None:
    """Hold out the images that a file such as test.json names, in whatever structure."""
    survey = catalog.survey
    for split in ("val", "test"):
        paths = [path for path, _ in survey.files((".json",)) if split_named_in(path.stem) == split]
        if best.is_final or best.has_splits or split in best.parts or len(paths) != 1:
            continue
        with suppress(InputError, OSError):
            require_size(path := paths[0], TABLE_BYTES)
            texts = dict.fromkeys(match[1] for match in _QUOTED.finditer(read_text(path)))
            cells = [text for text in texts if not text.isdigit() and catalog.around.knows(text)]
            finder = FileFinder(path, cells, catalog.around, "image", split)
            numbers = survey.numbers_at(path.parent, filter(None, map(finder.find, cells)))
            if best.train and 0 < np.isin(best.train.numbers, numbers).mean() < 1:
                best.hold_out({split: numbers}, "a list puts it in {}")
                best.files[path] = split
                best.problems.tell(path, f"the images that it names are the {split} split")


def _read(catalog: Catalog, family: list[Table], problems: Problems) -> dict[str, Indices]:
    lead, survey, splits = family[0], catalog.survey, dict[str, Indices]()
    for table in family:
        column = _split_column(table, catalog.top(table)) if table is lead else None
        columns = Columns(("image",), () if column else ("split",), catalog.named, bool(column))
        for name, entries in catalog.read([table], columns, problems).items():
            numbers = survey.numbers_of(images_of(entries))
            if column is None:
                splits[name] = numbers
            elif entries:
                named = np.array(_splits_by(table, column, entries, problems))
                splits |= {
                    split: numbers[named == split] for split in sorted({*named.tolist()} - {""})
                }
    return splits


def _splits_by(
    table: Table, column: str, entries: Sequence[Entry], problems: Problems
) -> list[str]:
    """Each row's split. All are empty if the whole column belies its first rows."""
    is_role = column == _ROLE
    column = column_for(_ROLE, entries[0].row.others or ()) or column if is_role else column
    cells = [(entry.row.others or {}).get(column, "") for entry in entries]
    counts = Counter(filter(None, cells))
    if all(cell.lower() in _CODES for cell in counts):
        codes = _meanings(table, column, {_CODES[cell.lower()] for cell in counts})
        meanings = {cell: codes[_CODES[cell.lower()]] for cell in counts}
        # In a table of labels, is_valid may mark the good images.
        valid = sum(count for cell, count in counts.items() if meanings[cell] == "val")
        is_sound = 2 * valid <= len(cells) or len(entries[0].row.others or ()) == 1
    else:
        meanings = {cell: _split_of(cell) or cell for cell in counts}
        is_sound = is_role or (all(map(_split_of, counts)) and "train" in meanings.values())
    if not is_sound:
        return [""] * len(cells)
    if len({*meanings.values()}) > 1 and (not is_role or [*meanings] != [*meanings.values()]):
        how = "".join(f", {a} for {b}" for a, b in sorted(meanings.items()) if a != b)
        what = "it" if column == LONE_FIELD else f"its column {column}"
        problems.tell(table.path, f"{what} is read as the split{how.replace(',', ', with', 1)}")
    return [meanings.get(cell, "") for cell in cells]


def _split_column(table: Table, rows: Sequence[Row]) -> str | None:
    """The column that gives the split: by name, or by number as is_train does."""
    if table.split not in ("", "train") or not rows:
        return None
    others = [name for name in rows[0].others or () if not IDENTIFIER.search(name)]
    if _ROLE in rows[0].cells:
        cells = {row.text(_ROLE).lower() for row in rows}
        # Beside labels, numbers are as likely folds.
        return _ROLE if any(map(_split_of, cells)) or (cells <= {*_CODES} and not others) else None
    is_lone = len(others) == 1 and not table.split
    is_for_splits = is_lone and re.search("split|partition", table.path.stem.lower())
    label = None if is_for_splits else column_for("label", others)
    for name in (name for name in others if name != label):
        cells = {(row.others or {}).get(name, "") for row in rows}
        is_flag = split_named_in(name) and (is_lone or name.lower().startswith("is"))
        if (is_flag or is_for_splits) and all(cell.lower() in _CODES for cell in cells):
            return name
        # Alone, a column that begins with "train" or "valid" may hold classes.
        if any(cells) and all(map(_split_of, cells - {""})) and (others[1:] or is_for_splits):
            return name
    return None


def _split_of(cell: str) -> str | None:
    """The split that a cell such as Training or PublicTest names."""
    is_plain = len(words_of(cell)) <= 2 and not re.search(r"[\d./\\]", cell)
    return split_named_in(cell) if is_plain else None


def _is_identifier(rows: Sequence[Row], name: str) -> bool:
    """An id that many images share is a class's, unless it is named for a group or a fold."""
    if not IDENTIFIER.search(name):
        return False
    cells = {(row.others or {}).get(name) for row in rows}
    return (
        10 * len(cells) > 9 * len(rows)
        or "fold" in name.lower()
        or bool(column_for("group", [name]))
    )


def _meanings(table: Table, column: str, codes: set[str]) -> dict[str, str]:
    if "2" in codes:
        return {"0": "train", "1": "val", "2": "test"}
    words = [SPLIT_NAMES[word] for word in words_of(table.path.stem) if word in SPLIT_NAMES]
    marked = split_named_in(column) or next(iter(words), "val")
    return {"1": marked, "0": "test" if marked == "train" else "train"}


def _is_numbering(rows: Sequence[Row], others: Sequence[str]) -> bool:
    """Whether the only field counts the rows from 1."""
    cells = [(row.others or {}).get(others[0]) for row in rows]
    counted = [str(number + 1) for number in range(max(len(rows), _FEWEST_NUMBERED))]
    return list(others) == [LONE_FIELD] and cells == counted


def _are_equal(first: dict[str, Indices], second: dict[str, Indices]) -> bool:
    return {k: {*v} for k, v in first.items()} == {k: {*v} for k, v in second.items()}
