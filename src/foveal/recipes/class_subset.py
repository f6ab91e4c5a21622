"""Scoring a model on some of its classes, as when an ImageNet-22k model meets ImageNet-1k."""

import re
from pathlib import Path

from foveal.data.samples import normal_name
from foveal.errors import InputError, listing
from foveal.files import read_text


def choose_columns(subset: str, own: tuple[str, ...], found: tuple[str, ...]) -> dict[str, int]:
    """The logit to keep for each class name. `own` are the model's classes, `found` the data's."""
    column = {name: index for index, name in enumerate(own)}
    if subset == "data":
        return {name: column[name] for name in found if name in column}
    path = Path(subset).expanduser()
    lines = [normal_name(line.strip()) for line in read_text(path).splitlines() if line.strip()]
    are_numbers = all(re.fullmatch(r"-1|\d+", line) for line in lines)
    if are_numbers and lines and not set(found) & set(own):
        return _by_row(path, [int(line) for line in lines], len(own), found)
    if unknown := [line for line in lines if line not in column]:
        raise InputError(f"{path} names classes that the model lacks: {listing(unknown)}.")
    return {name: column[name] for name in lines}


def _by_row(path: Path, rows: list[int], outputs: int, found: tuple[str, ...]) -> dict[str, int]:
    if len(rows) != len(found) or max(rows) >= outputs:
        raise InputError(
            f"{path} should give a row below {outputs} for each of the data's {len(found)} "
            f"classes, but has {len(rows)} rows, up to {max(rows)}."
        )
    return {name: row for name, row in zip(found, rows, strict=True) if row >= 0}
