"""Rows of results, as a CSV file or as lines on standard output."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from foveal.errors import InputError
from foveal.files import writing
from foveal.reporting.text import printable, spreadsheet_cell

Row = Sequence[str | float | None]


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Row]) -> None:
    """An earlier file of that name stays as it is until the new one is complete."""
    if path.suffix.lower() != ".csv":
        raise InputError(f"{path} should end in .csv.")
    with (
        writing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([spreadsheet_cell(_text(cell)) for cell in row] for row in rows)


def print_rows(rows: Iterable[Row]) -> None:
    for row in rows:
        cells = (printable(_text(cell)).replace("\n", "\\n") for cell in row if cell is not None)
        print("\t".join(cells))


def _text(cell: str | float | None) -> str:
    return "" if cell is None else cell if isinstance(cell, str) else f"{cell:.6f}"
