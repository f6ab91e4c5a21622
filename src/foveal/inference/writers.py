"""Writes predictions: tables, pictures and embeddings."""

import csv
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.errors import InputError
from foveal.files import to_json, writing
from foveal.reporting.text import one_line, spreadsheet_cell


class Drawing(NamedTuple):
    inputs: tuple[str | None, ...]
    """What to print before the names of its files."""
    stem: str
    pictures: Mapping[str, NDArray[Any] | Image.Image]
    """By the ending of each one's name. None of them if the image could not be read."""
    text: str | None = None
    """For a .txt file of the same stem."""


def is_json_lines(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in (".jsonl", ".ndjson")


def write_records(
    records: Iterable[Mapping[str, Any]], path: Path | None, number_format: str
) -> Path | None:
    """Write CSV or JSON Lines, by the file's ending. Without a file, print the values."""

    def text(cell: Any) -> str:
        if isinstance(cell, str | int):
            return str(cell)
        return "" if cell is None else f"{cell:{number_format}}"

    if path is None:
        for record in records:
            _print_row(text(cell) for cell in record.values() if cell is not None)
        return None
    if path.suffix.lower() != ".csv" and not is_json_lines(path):
        raise InputError(f"{path} should end in .csv or .jsonl.")
    with (
        writing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file)
        for number, record in enumerate(records):
            if is_json_lines(path):
                file.write(f"{to_json(record)}\n")
            else:
                rows = [[*record.values()]] if number else [[*record], [*record.values()]]
                table.writerows([spreadsheet_cell(text(cell)) for cell in row] for row in rows)
    return path


def write_drawings(drawings: Iterable[Drawing], folder: Path) -> Path:
    """Write PNG files, numbered so that they replace nothing, and print their names."""
    if folder.suffix and not folder.is_dir():
        raise InputError(f"This model draws pictures, so --out must be a folder, not {folder}.")
    has_drawn = False
    for inputs, stem, pictures, text in drawings:
        endings = [f"{ending}.png" for ending in pictures] + [".txt"] * (text is not None)
        stems = (f"{stem}-{n}" if n > 1 else stem for n in count(1))
        choices = ([folder / f"{stem}{ending}" for ending in endings] for stem in stems)
        paths = next(paths for paths in choices if not any(path.exists() for path in paths))
        for path, picture in zip(paths, pictures.values(), strict=False):
            with writing(path) as scratch:
                image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
                image.save(scratch, "PNG")
        if text is not None:
            with writing(paths[-1]) as scratch:
                scratch.write_text(text, encoding="utf-8")
        has_drawn |= bool(paths)
        _print_row(str(cell) for cell in (*inputs, *paths) if cell is not None)
    if not has_drawn:
        raise InputError("No image could be read.")
    return folder


def write_embeddings(path: Path, embeddings: Mapping[str, NDArray[Any]]) -> Path:
    if not embeddings:
        raise InputError("No image could be read.")
    with writing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, paths=np.array(list(embeddings)), features=np.stack([*embeddings.values()]))
    return path


def _print_row(cells: Iterable[str]) -> None:
    print("\t".join(map(one_line, cells)))
