"""Cuts a table's text into lines and cells."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from foveal.data.images.decode import SUFFIXES
from foveal.errors import InputError

Record: TypeAlias = tuple[int, list[str]]
"""A row's first line and its cells."""

BLANKS = " \t\r\n\xa0\u200b\u202f\u3000\ufeff"


def delimited_records(
    path: Path, text: str, delimiter: str, is_whole: bool = True
) -> Iterator[Record]:
    """The records that are not blank, without empty last cells."""
    # An open quote takes in all that follows it, this last line too.
    lines = lines_of(text + ("\n\0\n" if is_whole else ""))
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    try:
        for record in reader:
            if any("\0" in cell for cell in record):
                if trimmed(record) != ["\0"]:
                    raise csv.Error("a quote is never closed")
                return
            if is_whole and any(_holds_rows(cell, delimiter) for cell in record):
                raise csv.Error("a quoted cell takes in the rows after it")
            if cells := trimmed(record):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if is_whole:
            raise InputError(f"{path}, line {line}: {error}. Look for a stray quote.") from error


def trimmed(record: list[str]) -> list[str]:
    cells = [cell.strip(BLANKS) for cell in record]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def lines_of(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r"[^\r\n]*(?:\r+\n|\r|\n)|[^\r\n]+", text))


def mentions_an_image(line: str) -> bool:
    return any(suffix in line.lower() for suffix in SUFFIXES)


def _holds_rows(cell: str, delimiter: str) -> bool:
    further = cell.strip(BLANKS).splitlines()[1:] if "\n" in cell or "\r" in cell else ()
    return any(delimiter in line and mentions_an_image(line) for line in further)
