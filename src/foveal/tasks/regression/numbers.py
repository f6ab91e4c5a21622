"""Reads a column of text as numbers, with either decimal mark."""

import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from foveal.errors import InputError

LARGEST = 1e30
"""Leaves room below float32's limit, in which an exported model answers."""

_MARKS = {"point": ".", "comma": ","}
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?((\d+|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?",
        re.IGNORECASE | re.ASCII,
    )
    for mark, other in (".,", ",.")
}


def parse_number(cell: str, mark: str) -> float:
    """NaN for anything but a number with this decimal mark. The other mark groups thousands."""
    text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").strip()
    if not _NUMBERS[mark].fullmatch(text):
        return math.nan
    value = float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", "."))
    return value if abs(value) <= LARGEST else math.nan


def is_number(cell: str) -> bool:
    return any(not math.isnan(parse_number(cell, mark)) for mark in ".,")


def parse_column(name: str, cells: Sequence[str], decimal: str | None) -> NDArray[np.float64]:
    """Without `decimal`, the cells that can be read in only one way decide for the others."""
    if decimal is not None or not (any("," in c for c in cells) or _may_be_thousands(cells)):
        return np.array([parse_number(cell, _MARKS[decimal or "point"]) for cell in cells])
    point, comma = (parse_column(name, cells, decimal) for decimal in _MARKS)
    lead = int(np.isnan(point).sum() - np.isnan(comma).sum())
    if lead == 0 and (differ := np.flatnonzero(np.abs(point - comma) > 0)).size:
        at = differ[0]
        raise InputError(
            f"'{cells[at]}' in {name} could be {point[at]:g} or {comma[at]:g}. Name the decimal "
            "mark with --regression.decimal point or --regression.decimal comma."
        )
    first, second = (comma, point) if lead > 0 else (point, comma)
    return np.where(np.isnan(first), second, first)


def _may_be_thousands(cells: Sequence[str]) -> bool:
    """As 1.100 may be beside 950."""
    are_groups = all(re.fullmatch(r"-?[1-9]\d?(\.\d{3})+", cell) for cell in cells if "." in cell)
    return are_groups and any(re.fullmatch(r"-?[1-9]\d\d", cell) for cell in cells)
