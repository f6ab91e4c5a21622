"""Scoring a model on some of its classes, as when an ImageNet-22k model meets ImageNet-1k."""

import re
from pathlib import Path

from foveal.data.names import normal_name
from foveal.errors import InputError, listing
from foveal.files import read_text


def choose_columns(
    subset: str, own: tuple[str, ...], are_named: bool, found: tuple[str, ...]
) -> dict[str, int]:
    """The logit to keep for each class name. `own` are the model's classes, `found` the data's."""
    column = {name: index for index, name in enumerate(own)}
    if subset == "data":
        return {name: column[name] for name in found if name in column}
    path = Path(subset).expanduser()
    lines = _lines(path)
    if _are_rows(lines) and not (are_named and set(lines) <= set(own)):
        rows = read_rows(path, len(found))
        if max(rows) >= len(own):
            raise InputError(f"{path} names row {max(rows)}, but the head has {len(own)} rows.")
        return {name: row for name, row in zip(found, rows, strict=True) if row >= 0}
    if unknown := [line for line in lines if line not in column]:
        raise InputError(f"{path} names classes that the model lacks: {listing(unknown)}.")
    return {name: column[name] for name in lines}


def read_rows(path: Path, classes: int) -> list[int]:
    """A head's row for each class in alphabetical order; -1 where it has none."""
    lines = _lines(path)
    if len(lines) != classes or not _are_rows(lines):
        raise InputError(
            f"{path} should hold {classes} row numbers, one for each of the data's classes."
        )
    return [int(line) for line in lines]


def _lines(path: Path) -> list[str]:
    lines = [normal_name(line.strip()) for line in read_text(path).splitlines() if line.strip()]
    if not lines:
        raise InputError(f"{path} names no class.")
    return lines


def _are_rows(lines: list[str]) -> bool:
    return all(re.fullmatch(r"-1|\d+", line) for line in lines)
