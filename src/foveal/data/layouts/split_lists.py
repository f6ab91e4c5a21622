"""Tables that say only which images are in which split, and leave the labels to another layout."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from foveal.data.layouts.choice import ambiguous
from foveal.data.layouts.reading import Reading
from foveal.data.layouts.tables import flag_of
from foveal.data.problems import Problems
from foveal.data.split_names import SPLIT_NAMES, split_named_in, words_of
from foveal.data.stores.base import Indices
from foveal.data.tables.catalog import Catalog, Table
from foveal.data.tables.columns import IDENTIFIER, Columns, Row
from foveal.data.tables.entries import images_of

_CODES = {"0": "0", "1": "1", "2": "2", "0.0": "0", "1.0": "1", "false": "0", "true": "1"}
_FEWEST_NUMBERED = 6


def is_split_list(catalog: Catalog, table: Table) -> bool:
    if catalog.survey.is_file or not (rows := catalog.top(table)):
        return False
    others = [name for name in rows[0].others or () if not IDENTIFIER.search(name)]
    if others and not _is_numbering(rows, others):
        return _coded_column(table, rows) is not None
    return bool(table.split or "split" in rows[0].cells) and catalog.names_images(table)


def find_lists(catalog: Catalog, readings: Sequence[Reading[Any]]) -> list[Table]:
    """A held-out table whose labels cannot be read still says which images are held out."""
    labelled = {path for r in readings for path, split in r.files.items() if split in r.parts}
    return [
        table
        for table in catalog.tables
        if is_split_list(catalog, table)
        or (table.split in ("val", "test") and table.path not in labelled and catalog.top(table))
    ]


def apply_lists(
    best: Reading[Any], catalog: Catalog, lists: Sequence[Table], flag: str | None
) -> None:
    """Divide the training images as the lists say."""
    if (train := best.train) is None or best.is_final:
        return
    # Lists for a split that has a folder of its own can be long, and say nothing new.
    in_folder = np.isin(train.numbers, catalog.survey.tree.splits.get("train", ()))
    if in_folder.all() and best.has_splits:
        if best.files:
            return
        lists = [table for table in lists if table.split != "train"]
    leads = [table for table in lists if table.split in ("", "train")] or list(lists)
    leads = [table for table in leads if flag_of(table) == flag] or leads
    chosen: dict[Table, tuple[list[Table], dict[str, Indices], Problems]] = {}
    for lead in leads:
        if chosen and lead.preference != next(iter(chosen)).preference:
            break
        family, problems = catalog.family(lead, list(lists)), Problems()
        splits = _read(catalog, family, problems)
        is_new = not any(_are_equal(splits, other) for _, other, _ in chosen.values())
        if is_new and any(np.isin(train.numbers, own).any() for own in splits.values()):
            chosen[lead] = family, splits, problems
    if len(chosen) > 1 and next(iter(chosen)).split in ("", "train"):
        raise ambiguous(catalog.survey, {f"the split of {t.name}": flag_of(t) for t in chosen})
    for lead, (family, splits, problems) in chosen.items():
        best.hold_out(splits, "a list puts it in {}")
        if "train" in splits and not best.has_splits and (rest := best.train):
            best.parts["train"] = rest.where(np.isin(rest.numbers, splits["train"]))
            best.source += f" and {lead.name}"
        for table in family:
            sources = [join.source] if (join := catalog.join_of(table)) else []
            best.files |= dict.fromkeys([*sources, *table.paths], table.split)
        best.problems += problems
    best.layout += ", split by lists" * bool(chosen)


def _read(catalog: Catalog, family: list[Table], problems: Problems) -> dict[str, Indices]:
    lead, survey = family[0], catalog.survey
    column = _coded_column(lead, catalog.top(lead))
    columns = Columns(("image",), ("split",), catalog.named, with_others=column is not None)
    splits = {}
    for table in family:
        for name, entries in catalog.read([table], columns, problems).items():
            splits[name] = survey.numbers_of(images_of(entries))
            if table is lead and column is not None:
                codes = np.array([_code(entry.row, column) for entry in entries])
                meanings, numbers = _meanings(lead, column, {*codes}), splits.pop(name)
                splits |= {split: numbers[codes == code] for code, split in meanings.items()}
                how = ", ".join(f"{code} for {split}" for code, split in meanings.items())
                problems.tell(lead.path, f"it is read as the split, with {how}")
    return splits


def _coded_column(table: Table, rows: Sequence[Row]) -> str | None:
    """The only column besides the image, if it gives the split by number, as is_train does."""
    others = [name for name in rows[0].others or () if not IDENTIFIER.search(name)]
    if len(others) != 1 or table.split or not all(_code(row, others[0]) for row in rows):
        return None
    is_named = split_named_in(others[0]) or re.search("split|partition", table.path.stem.lower())
    return others[0] if is_named else None


def _code(row: Row, column: str) -> str:
    return _CODES.get((row.others or {}).get(column, "").lower(), "")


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
    return list(others) == ["value"] and cells == counted


def _are_equal(first: dict[str, Indices], second: dict[str, Indices]) -> bool:
    return {k: {*v} for k, v in first.items()} == {k: {*v} for k, v in second.items()}
