"""Rows of results, as a CSV file or as lines on standard output."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from foveal.errors import InputError
from foveal.files import to_json, writing
from foveal.reporting.text import printable, spreadsheet_cell

Row = Sequence[str | float | None]


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Row]) -> None:
    """An earlier file of that name stays as it is until the new one is complete."""
    if path.suffix.lower() != ".csv":
        raise InputError(f"{path} should end in .csv or .jsonl.")
    with (
        writing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([spreadsheet_cell(_text(cell)) for cell in row] for row in rows)


def write_json_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with writing(path) as scratch, scratch.open("w", encoding="ascii", newline="\n") as file:
        file.writelines(f"{to_json(record)}\n" for record in records)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Names on the left, and figures aligned on the right."""
    lines = [[one_line(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for name, *figures in lines:
        cells = (f"{cell:>{width}}" for cell, width in zip(figures, widths[1:], strict=True))
        print(name + " " * (widths[0] - cell_len(name)), *cells, sep="  ")


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def print_rows(rows: Iterable[Row]) -> None:
    for row in rows:
        cells = (one_line(_text(cell)) for cell in row if cell is not None)
        print("\t".join(cells))


def _text(cell: str | float | None) -> str:
    return "" if cell is None else cell if isinstance(cell, str) else f"{cell:.6f}"
