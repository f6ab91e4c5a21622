"""Which columns of a table hold its labels: one, several, or one for each class."""

import re
from collections.abc import Callable, Mapping, Sequence

from foveal.data.layouts.tables import ReadRows
from foveal.data.problems import Problems
from foveal.data.split_names import split_named_in
from foveal.data.tables.columns import IDENTIFIER, Columns, MissingColumns, column_key
from foveal.data.tables.entries import Entry
from foveal.errors import InputError, listing, suggestion

YES = {"1", "1.0", "+1", "true", "yes"}
NO = {"0", "0.0", "false", "no"}
UNSURE = {"-1", "-1.0", "", "nan"}

_LIKE_A_LABEL = re.compile(r".*labels?|diagnosis|dx")
_WHOLE_OR_EMPTY = re.compile(r"(-?\d+(\.0*)?)?")

_Splits = dict[str, list[Entry]]


def read_labels(read: ReadRows, named: Mapping[str, str], problems: Problems) -> _Splits:
    """The entries, each with the role "label"."""
    given = named.get("label")
    try:
        splits = read(Columns(("image", "label"), ("split",), named))
    except MissingColumns as refusal:
        roles = {role: name for role, name in named.items() if role != "label"}
        try:
            splits = read(Columns(("image",), ("split",), roles, with_others=True))
        except MissingColumns:
            raise refusal from None
        if (labelled := _from_other_columns(splits, given, problems)) is None:
            raise
        return labelled
    cells = {entry.row.text("label").lower() for own in splits.values() for entry in own}
    if given and {"1.0", "0.0", "-1.0", ""} == cells:  # One of a column for each class.
        _tell_unsure(splits, cells, problems)
        return _relabelled(splits, lambda entry: str(int(entry.row.text("label") in YES)))
    return splits


def _from_other_columns(splits: _Splits, given: str | None, problems: Problems) -> _Splits | None:
    lead = next((splits[name] for name in ("train", *splits) if splits.get(name)), [])
    if not lead:
        return splits
    table, names = lead[0].table, [*dict.fromkeys(n for e in lead for n in e.row.others or ())]
    values = {name: {_cell(entry, name).lower() for entry in lead} for name in names}
    if given:
        names = _given_columns(given, names, lead[0])
    else:
        names = [n for n in names if not IDENTIFIER.search(n) or _are_flags(values[n])]
        names = [n for n in names if not (n.lower().startswith("is") and split_named_in(n))]
    flags = [name for name in names if _are_flags(values[name])]
    if not given and names and all(map(str.isdigit, names)) and flags != names:
        if names[1:]:
            problems.tell(
                table, f"field {names[0]} is the label; for another, --columns label={names[1]}"
            )
        return _relabelled(splits, lambda entry: _cell(entry, names[0]))
    # Beside class folders, a metadata table's columns are no labels.
    is_metadata = table.stem.lower() == "metadata"
    others = [name for name in names if not _are_flags(values[name])]
    likely = [name for name in others if _LIKE_A_LABEL.fullmatch(column_key(name))]
    if not given and not is_metadata and len(likely) == 1 < len(names):
        problems.tell(table, f"the label is {likely[0]}; for another, give --columns label=NAME")
        return _relabelled(_with_columns(splits, likely, problems), lambda e: _cell(e, likely[0]))
    if len(flags) > 1 and (not given or flags == names):
        splits = _with_columns(splits, flags, problems)
        _tell_unsure(splits, set().union(*(values[name] for name in flags)), problems)
        if others:
            how = f"the classes are its columns {listing(flags, 8)}, and not {listing(others, 8)}"
            problems.tell(table, f"{how}. To choose, give --columns label=NAME,NAME")
        return _relabelled(splits, lambda e: tuple(n for n in flags if _cell(e, n).lower() in YES))
    if given:
        splits = _with_columns(splits, names, problems)
        return _relabelled(splits, _joiner(names, values))
    is_lone = len(names) == 1 and not is_metadata
    if is_lone and (likely or all(map(_WHOLE_OR_EMPTY.fullmatch, values[names[0]]))):
        return _relabelled(_with_columns(splits, names, problems), lambda e: _cell(e, names[0]))
    return None


def _given_columns(given: str, names: Sequence[str], entry: Entry) -> list[str]:
    keys = {column_key(name): name for name in names}
    for name in given.split(","):
        if column_key(name) not in keys:
            hint = suggestion(name, names) or f" It has {listing(names, 12) or 'no other'}."
            raise MissingColumns(f"{entry.table} has no column '{name.strip()}'.{hint}")
    return [*dict.fromkeys(keys[column_key(name)] for name in given.split(","))]


def _with_columns(splits: _Splits, names: Sequence[str], problems: Problems) -> _Splits:
    """Without a test table that lacks these columns, as a competition's does."""
    kept = {}
    for split, entries in splits.items():
        header = {column_key(name) for entry in entries[:100] for name in entry.row.others or ()}
        lacking = [name for name in names if entries and column_key(name) not in header]
        if lacking and split != "test":
            raise InputError(f"{entries[0].table} has no column '{lacking[0]}'.")
        if lacking:
            problems.note(entries[0].table, "it cannot be read as a test split, so it is left out")
        else:
            kept[split] = entries
    return kept


def _joiner(
    names: Sequence[str], values: Mapping[str, set[str]]
) -> Callable[[Entry], tuple[str, ...]]:
    """Each column gives a label, under the column's name if it would say nothing without it."""
    plain = (values[n] - {""} for n in names)
    is_clear = not any(all(map(_WHOLE_OR_EMPTY.fullmatch, own)) or _are_flags(own) for own in plain)

    def labels(entry: Entry) -> tuple[str, ...]:
        cells = {name: cell for name in names if (cell := _cell(entry, name))}
        return tuple(cell if is_clear else f"{name}={cell}" for name, cell in cells.items())

    return labels


def _are_flags(values: set[str]) -> bool:
    return values <= YES | NO | UNSURE and values != {""}


def _tell_unsure(splits: _Splits, values: set[str], problems: Problems) -> None:
    kinds = {"-1" if value.startswith("-") else "a blank cell" for value in values & UNSURE}
    if kinds:
        table = next(entries[0].table for entries in splits.values() if entries)
        problems.tell(table, f"in a class's column, {' or '.join(sorted(kinds))} is taken for no")


def _cell(entry: Entry, name: str) -> str:
    others = entry.row.others or {}
    if name in others:
        return others[name]
    # Each table may spell the names in its own way.
    return next((cell for key, cell in others.items() if column_key(key) == column_key(name)), "")


def _relabelled(splits: _Splits, label: Callable[[Entry], tuple[str, ...] | str]) -> _Splits:
    def relabel(entry: Entry) -> Entry:
        cells = {**entry.row.cells, "label": label(entry)}
        return entry._replace(row=entry.row._replace(cells=cells, others=None))

    return {name: [*map(relabel, entries)] for name, entries in splits.items()}
