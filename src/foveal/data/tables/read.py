"""The one reader of tables: CSV, TSV, JSON Lines, workbooks and lists, however they were saved."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from foveal.data.limits import TABLE_BYTES, require_size
from foveal.data.problems import Problems
from foveal.data.survey.tree import is_image_name
from foveal.data.tables.columns import Columns, Row, column_key
from foveal.data.tables.headerless import (
    LONE_FIELD,
    SAMPLED,
    Knows,
    header_for,
    image_field,
    spaced_records,
)
from foveal.data.tables.records import (
    BLANKS,
    Record,
    delimited_records,
    lines_of,
    mentions_an_image,
    trimmed,
)
from foveal.data.tables.workbook import WORKBOOK_SUFFIXES, read_workbook
from foveal.errors import InputError, listing
from foveal.files import read_decoded

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".lst", *WORKBOOK_SUFFIXES)
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20


class _Grid(NamedTuple):
    """One way to cut a table into cells: a delimiter, or a workbook's sheet."""

    top: list[Record]
    records: Callable[[], Iterable[Record]]
    cure: str = ""
    """For a row with too many cells."""

    @property
    def rows(self) -> list[list[str]]:
        return [cells for _, cells in self.top]


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and path.is_file()


def read_table(
    path: Path, columns: Columns, knows: Knows = lambda _: False, problems: Problems | None = None
) -> Iterator[Row]:
    """Every cell stays text, so that 007, NA and None are what they seem."""
    require_size(path, TABLE_BYTES)
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        text, grids = "", [*map(_sheet, read_workbook(path).values())]
    else:
        text = _read_text(path, columns.encoding, problems)
        if text.lstrip(BLANKS)[:1] in ("{", "[") and path.suffix.lower() not in (".csv", ".tsv"):
            return _json_rows(path, text, columns)
        grids = _delimited(path, text)
    for grid in grids:
        if rows := _under_header(path, grid, columns):
            return rows
    first = grids[0].rows if grids else []
    for grid in grids:
        if max(map(len, grid.rows), default=0) > 1 and (
            rows := _by_content(path, grid, columns, knows)
        ):
            return rows
    is_list = path.suffix.lower() in (".txt", ".lst") or mentions_an_image(str(first[:2]))
    if text and first and is_list and 2 * sum(len(cells) == 1 for cells in first) >= len(first):
        records = partial(spaced_records, text, knows)
        return _listed(path, _Grid([*islice(records(), SAMPLED)], records), columns, knows)
    widest: list[str] = max(first[:_LINES_ABOVE_HEADER], key=len, default=[])
    raise columns.refusal(path, widest)


def _read_text(path: Path, encoding: str | None, problems: Problems | None) -> str:
    text, found = read_decoded(path, encoding)
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save the table as CSV.")
    if problems is not None and encoding is None and found != "utf-8":
        problems.tell(path, f"it is read as {found}. If its names look wrong, give --encoding")
    return text


def _sheet(rows: Sequence[Record]) -> _Grid:
    records = [(line, kept) for line, cells in rows if (kept := trimmed(cells))]
    return _Grid(records[:SAMPLED], lambda: records)


def _delimited(path: Path, text: str) -> list[_Grid]:
    """The delimiter that gives the widest row comes first."""
    opening = "".join(islice(lines_of(text), SAMPLED))
    grids = [
        _Grid(
            [*delimited_records(path, opening, delimiter, False)],
            partial(delimited_records, path, text, delimiter),
            f"; quote any that holds '{delimiter}'",
        )
        for delimiter in _DELIMITERS
    ]
    return sorted(grids, key=lambda g: -max(map(len, g.rows[:_LINES_ABOVE_HEADER]), default=0))


def _under_header(path: Path, grid: _Grid, columns: Columns) -> Iterator[Row] | None:
    top = grid.top[:_LINES_ABOVE_HEADER]
    for line, header in top:
        # A title can be a column's name, but the header is as wide as what follows it.
        is_title = len(header) == 1 and len(top[-1][1]) > 1
        if not is_title and (places := columns.match(header)) is not None:
            return _rows(path, grid, places, line, header, columns.with_others)
    return None


def _by_content(path: Path, grid: _Grid, columns: Columns, knows: Knows) -> Iterator[Row] | None:
    """For a table without a header, or whose column of images has an unusual name."""
    wide = [(line, cells) for line, cells in grid.top if len(cells) > 1]
    image = image_field([cells for _, cells in wide], knows)
    if image is None or 2 * len(wide) < len(grid.top):
        return None
    names = ("".join(cells[image : image + 1]) for _, cells in wide)
    above = next(at for at, name in enumerate(names) if is_image_name(name) or knows(name))
    if not above:
        return _unnamed(path, grid, header_for([cells for _, cells in wide], image), 0, columns)
    line, header = wide[above - 1]
    header = header + [""] * (image + 1 - len(header))
    if (places := columns.naming(image=header[image]).match(header)) is None:
        raise columns.refusal(path, header)
    return _rows(path, grid, places, line, header, columns.with_others)


def _listed(path: Path, grid: _Grid, columns: Columns, knows: Knows) -> Iterator[Row]:
    """For fields with spaces between them. A header may name all of them, or all but the image."""
    rows, after = grid.rows, 0
    if not rows:
        raise columns.refusal(path, [])
    for line, cells in grid.top[:2]:
        names = " ".join(cells).split()
        if is_image_name(cells[0]) or any(map(is_image_name, cells)) or len(rows) < 2:
            break
        names = ["image", *names] if len(names) == len(rows[-1]) - 1 > 2 else names
        if columns._replace(required=["image"], named={}).match(names) is not None:
            if len(names) == len(rows[-1]) and (places := columns.match(names)) is not None:
                return _rows(path, grid, places, line, names, columns.with_others)
            after = line
    rows = [cells for line, cells in grid.top if line > after] or rows
    image = image_field(rows, lambda _: False) or 0
    return _unnamed(path, grid, header_for(rows, image), after, columns)


def _unnamed(
    path: Path, grid: _Grid, header: list[str], after: int, columns: Columns
) -> Iterator[Row]:
    own = columns.naming(label=LONE_FIELD) if LONE_FIELD in header else columns
    if (places := own.match(header)) is None:
        raise columns.refusal(path, header)
    return _rows(path, grid, places, after, header, columns.with_others)


def _rows(
    path: Path,
    grid: _Grid,
    places: dict[str, int],
    after: int,
    header: list[str],
    with_others: bool,
) -> Iterator[Row]:
    keys = [column_key(name) for name in header]
    doubled = [header[place] for place in places.values() if keys.count(keys[place]) > 1]
    repeated = [name for name, count in Counter(header).items() if name and count > 1]
    if doubled := doubled or (repeated if with_others else []):
        raise InputError(f"{path} has two columns named '{doubled[0]}'. Rename one.")
    spare = {name: at for at, name in _spare(header, places) if with_others and name}
    fault = f"it has more cells than the header{grid.cure}"
    for line, cells in grid.records():
        if line > after and cells != header:
            found = {role: cells[at] if at < len(cells) else "" for role, at in places.items()}
            others = {name: "".join(cells[at : at + 1]) for name, at in spare.items()} or None
            yield Row(line, {**found}, fault if len(cells) > len(header) else None, others)


def _spare(header: Sequence[str], places: Mapping[str, int]) -> Iterator[tuple[int, str]]:
    """The columns without a role. A group's stays among them, as it may be a class's name."""
    taken = {at for role, at in places.items() if role != "group"}
    return ((at, name) for at, name in enumerate(header) if at not in taken)


def _json_rows(path: Path, text: str, columns: Columns) -> Iterator[Row]:
    has_matched, keys = False, list[str]()
    for line, content in enumerate(lines_of(text), 1):
        if not content.strip(BLANKS):
            continue
        try:
            record = json.loads(content.strip(BLANKS), parse_int=str, parse_float=str)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {line}, is not one JSON object. Give one to a line.")
        keys, values = list(record), list(record.values())
        if (places := columns.match(keys)) is None:
            yield Row(line, {}, f"it lacks one of {listing(columns.required)}")
        else:
            has_matched = True
            row = _json_row(line, {role: values[place] for role, place in places.items()})
            if columns.with_others:
                others = {key: _json_text(values[at]) for at, key in _spare(keys, places)}
                row = row._replace(others=others)
            yield row
    if not has_matched:
        raise columns.refusal(path, keys)


def _json_row(line: int, values: Mapping[str, Any]) -> Row:
    cells: dict[str, tuple[str, ...] | str] = {}
    for role, value in values.items():
        if not isinstance(value, list):
            cells[role] = _json_text(value)
        elif any(isinstance(item, list) for item in value):
            return Row(line, {}, f"its {role} is a list of lists")
        else:
            cells[role] = tuple(map(_json_text, value))
    return Row(line, cells)


def _json_text(value: Any) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    return value.strip(BLANKS) if isinstance(value, str) else ""
