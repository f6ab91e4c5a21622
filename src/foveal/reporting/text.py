"""Makes text and numbers fit to show. Names come from users' files and must stay text."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich.cells import cell_len

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?(e[-+]?\d+)?")


def printable(text: str) -> str:
    """With escape sequences spelt out, so that a terminal does not obey them."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def spreadsheet_cell(text: str) -> str:
    """With an apostrophe before anything that a spreadsheet would run as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def number(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(number(item) for item in value)
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return str(value)


def format_values(values: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {number(value)}" for name, value in values.items())


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"


def speed(images_per_second: float) -> str:
    digits = ",.0f" if images_per_second >= 100 else ".3g"
    return f"{images_per_second:{digits}} images/s"


def tenths(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def print_table(rows: Iterable[Sequence[str]]) -> None:
    for line in table_lines(rows):
        print(line)


def table_lines(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Names on the left, and numbers aligned on the right."""
    lines = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for name, *numbers in lines:
        cells = (f"{cell:>{width}}" for cell, width in zip(numbers, widths[1:], strict=True))
        yield "  ".join([name + " " * (widths[0] - cell_len(name)), *cells])
