"""The one reader of tables: CSV, TSV, JSON Lines and plain lists, however they were saved."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from foveal.data.images.decode import SUFFIXES
from foveal.data.limits import TABLE_BYTES, require_size
from foveal.errors import InputError, listing
from foveal.files import read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".lst")
# For each role, the usual names of its column, best first.
USUAL_NAMES = {
    "image": (
        "imagepath imgpath filepath path filename imagefile imagename imgname file fname "
        "image img photo picture imageid imgid id"
    ),
    "label": (
        "label labels classname labelname class classes category categories target tags tag "
        "classid labelid categoryid species breed y"
    ),
    "split": "split subset set partition",
    "text": "text sentence sentences sent expression phrase prompt query caption description",
    "mask": "mask maskpath maskfile maskfilename maskname segmentation",
    "category": "category class label",
}
_UNNAMED = ("image", "label", "split")
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_BLANKS = " \t\r\n\xa0\u200b\u202f\u3000\ufeff"


class MissingColumns(InputError):
    pass


class Row(NamedTuple):
    line: int
    cells: dict[str, tuple[str, ...] | str]
    """By role. Only JSON can hold a list."""
    fault: str | None = None
    others: dict[str, str] | None = None
    """The cells that have no role, by their column's name, if they were asked for."""

    def text(self, role: str) -> str:
        cell = self.cells.get(role, "")
        return cell if isinstance(cell, str) else " ".join(cell)

    def texts(self, role: str) -> tuple[str, ...]:
        cell = self.cells.get(role, "")
        return tuple(filter(None, (cell,) if isinstance(cell, str) else cell))


class Columns(NamedTuple):
    """The roles that a reader wants, and the user's own names for any of them."""

    required: Sequence[str]
    optional: Sequence[str]
    named: Mapping[str, str]
    with_others: bool = False

    def match(self, header: Sequence[str]) -> dict[str, int] | None:
        """Each role's position, or None if this is not the header."""
        keys, places = [column_key(cell) for cell in header], dict[str, int]()
        for role in sorted((*self.required, *self.optional), key=lambda r: r not in self.named):
            names = (
                [column_key(self.named[role])] if role in self.named else USUAL_NAMES[role].split()
            )
            free = (keys.index(name) for name in names if name in keys)
            if (place := next((p for p in free if p not in places.values()), None)) is not None:
                places[role] = place
            elif role in self.required or role in self.named:
                return None
        return places

    def refusal(self, path: Path, header: Iterable[str]) -> MissingColumns:
        roles = [role for role in self.optional if role in self.named]
        wanted = [self.named.get(role, role) for role in (*self.required, *roles)]
        example = " ".join(f"{role}=NAME" for role in self.required)
        return MissingColumns(
            f"{path} should have columns for {listing(wanted)}, but has: "
            f"{listing(header, 12) or 'nothing'}. Name yours with --columns {example}."
        )


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and path.is_file()


def read_table(path: Path, columns: Columns) -> Iterator[Row]:
    """Every cell stays text, so that 007, NA and None are what they seem."""
    require_size(path, TABLE_BYTES)
    text = read_text(path)
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save the table as CSV.")
    if text.lstrip(_BLANKS).startswith(("{", "[")) and path.suffix.lower() not in (".csv", ".tsv"):
        return _json_rows(path, text, columns)
    opening = "".join(islice(_lines(text), 10 * _LINES_ABOVE_HEADER))
    tops = {
        d: list(islice(_records(path, opening, d, False), _LINES_ABOVE_HEADER)) for d in _DELIMITERS
    }
    tops = dict(sorted(tops.items(), key=lambda top: -max((len(r) for _, r in top[1]), default=0)))
    for delimiter, records in tops.items():
        for line, header in records:
            # A title can be a column's name, but the header is as wide as what follows it.
            is_title = len(header) == 1 and all(len(other) > 1 for _, other in records[-1:])
            if not is_title and (places := columns.match(header)) is not None:
                return _delimited_rows(
                    path, text, delimiter, places, line, header, columns.with_others
                )
    first = next(iter(tops.values()))
    is_list = set(columns.required) <= set(_UNNAMED) and not columns.named
    lines = [" ".join(cells) for _, cells in first if not _is_remark(" ".join(cells), columns)]
    is_spaced = path.suffix.lower() in (".txt", ".lst") and all(len(c) == 1 for _, c in first)
    if is_list and lines and (_names_an_image(lines[0]) or is_spaced):
        return _listed_rows(path, text, columns, tops)
    widest = max((cells for _, cells in first), key=len, default=[])
    raise columns.refusal(path, widest)


def _delimited_rows(
    path: Path,
    text: str,
    delimiter: str,
    places: dict[str, int],
    after: int,
    header: list[str],
    with_others: bool = False,
) -> Iterator[Row]:
    keys = [column_key(name) for name in header]
    doubled = [header[place] for place in places.values() if keys.count(keys[place]) > 1]
    if doubled := doubled or [n for n in header if with_others and n and header.count(n) > 1]:
        raise InputError(f"{path} has two columns named '{doubled[0]}'. Rename one.")
    spare = {
        n: at for at, n in enumerate(header) if with_others and n and at not in places.values()
    }
    fault = f"it has more cells than the header; quote any that holds '{delimiter}'"
    for line, cells in _records(path, text, delimiter):
        if line > after and cells != header:
            found = {role: cells[at] if at < len(cells) else "" for role, at in places.items()}
            others = {name: "".join(cells[at : at + 1]) for name, at in spare.items()} or None
            yield Row(line, {**found}, fault if len(cells) > len(header) else None, others)


def _listed_rows(
    path: Path, text: str, columns: Columns, tops: Mapping[str, list[tuple[int, list[str]]]]
) -> Iterator[Row]:
    """With no header: the image, its label and perhaps its split, as far as they are wanted."""
    for delimiter, records in tops.items():
        widths = [len(cells) for _, cells in records if len(cells) > 1 and _is_image(cells[0])]
        if 2 * len(widths) >= len(records):
            header = [f"{path} {role}" for role in _UNNAMED[: max(widths)]]
            wanted = {*columns.required, *columns.optional, *["label"] * columns.with_others}
            places = {role: at for at, role in enumerate(_UNNAMED[: len(header)]) if role in wanted}
            yield from _delimited_rows(path, text, delimiter, places, 0, header)
            return
    for line, content in enumerate(_lines(text), 1):
        content = content.strip(_BLANKS)
        if content and not _is_remark(content, columns):
            cells = [content] if _is_image(content) else content.rsplit(None, 1)
            yield Row(line, dict(zip(_UNNAMED, (cell.strip('"') for cell in cells), strict=False)))


def _is_remark(line: str, columns: Columns) -> bool:
    """In a list: a comment, or a header with spaces between its names."""
    return not _names_an_image(line) and (line[0] == "#" or columns.match(line.split()) is not None)


def _json_rows(path: Path, text: str, columns: Columns) -> Iterator[Row]:
    has_matched, keys = False, list[str]()
    for line, content in enumerate(_lines(text), 1):
        if not content.strip(_BLANKS):
            continue
        try:
            record = json.loads(content.strip(_BLANKS), parse_int=str, parse_float=str)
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
                spare = (at for at in range(len(keys)) if at not in places.values())
                row = row._replace(others={keys[at]: _json_text(values[at]) for at in spare})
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
    return value.strip(_BLANKS) if isinstance(value, str) else ""


def _records(
    path: Path, text: str, delimiter: str, is_whole: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """The records that are not blank, each with its first line, and without empty last cells."""
    # An open quote takes in all that follows it, this last line too.
    lines = _lines(text + ("\n\0\n" if is_whole else ""))
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    try:
        for record in reader:
            cells = [cell.strip(_BLANKS) for cell in record]
            if any("\0" in cell for cell in cells):
                if cells != ["\0"]:
                    raise csv.Error("a quote is never closed")
                return
            if is_whole and any(_holds_rows(cell, delimiter) for cell in cells):
                raise csv.Error("a quoted cell takes in the rows after it")
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if is_whole:
            raise InputError(f"{path}, line {line}: {error}. Look for a stray quote.") from error


def _holds_rows(cell: str, delimiter: str) -> bool:
    further = cell.splitlines()[1:] if "\n" in cell or "\r" in cell else ()
    return any(delimiter in line and _names_an_image(line) for line in further)


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r"[^\r\n]*(?:\r+\n|\r|\n)|[^\r\n]+", text))


def column_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


def _names_an_image(line: str) -> bool:
    return any(suffix in line.lower() for suffix in SUFFIXES)
