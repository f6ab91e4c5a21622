"""Finds a frame's columns of images and masks, and the images that their cells stand for."""

import logging
import os
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from foveal.data.frames.frame import Frame
from foveal.data.images.decode import UnreadableImage
from foveal.data.images.in_memory import KINDS, Held, hold, is_in_memory
from foveal.data.survey.annotations import is_named_for_masks
from foveal.data.survey.survey import Survey
from foveal.data.survey.tree import Tree, is_image_name
from foveal.data.tables.columns import column_for, column_key
from foveal.data.tables.file_finder import FileFinder, Surroundings
from foveal.errors import InputError, listing, suggestion, wrong_type

log = logging.getLogger(__name__)

_ROWS_SAMPLED = 64
_GRID_NAMES = ("image", "img", "pixelvalues", "mask", "annotation", "label")


class ImageColumns(NamedTuple):
    image: str
    mask: str | None
    others: list[str]
    """Further columns of images in memory, which no task reads."""


def find_image_columns(frame: Frame, named: Mapping[str, str]) -> ImageColumns:
    """By the user's names, else by the cells, with the usual names first."""
    top = [*islice(frame.rows(), _ROWS_SAMPLED)]
    firsts = {n: next((row[n] for row in top if row[n] is not None), None) for n in frame.columns}
    held = [name for name, cell in firsts.items() if name in frame.images or _is_image(cell, name)]
    paths = [name for name, cell in firsts.items() if _is_path(cell) and is_image_name(str(cell))]
    given = {role: _column(frame, named[role]) for role in ("image", "mask") if role in named}
    masks = [n for n in (*held, *paths) if is_named_for_masks(n) and n != given.get("image")]
    # An array under an unusual name is as likely an embedding.
    sure = [n for n in held if column_for("image", [n]) or not hasattr(firsts[n], "shape")]
    kinds = (
        [n for n in kind if n not in (*masks, given.get("mask"))] for kind in (sure, paths, held)
    )
    among = next(filter(None, kinds), [])
    image = given.get("image") or column_for("image", among or frame.columns)
    if (image := image or next(iter(among), None)) is None:
        raise InputError(
            f"The {frame.kind} has no column of images, only {listing(frame.columns, 12) or 'none'}"
            f". Give it one named image, of paths, {KINDS}."
        )
    # A column of paths is a mask's only by the names that a table would need.
    likely = column_for("mask", masks) or next((name for name in masks if name in held), None)
    mask = given.get("mask") or likely
    return ImageColumns(image, mask, [name for name in held if name not in (image, mask)])


def image_in(cell: Any, place: str, is_mask: bool = False) -> str | Held:
    """A path, which is empty for a missing cell, or the image itself."""
    if cell is None or _is_path(cell) or type(cell) is int:
        return "" if cell is None else str(cell) if type(cell) is int else os.fsdecode(cell)
    try:
        cell = np.array(cell) if _is_grid(cell) else cell
    except ValueError:
        return UnreadableImage(place, "its rows differ in length")
    if not is_in_memory(cell):
        raise wrong_type(place, cell, f"paths, {KINDS}")
    try:
        images = [*hold(cell, is_mask)]
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    if len(images) != 1:
        raise InputError(f"{place} holds {len(images)} images. Give each a row of its own.")
    return images[0]


def images_to_predict(frame: Frame, with_text: bool) -> list[tuple[str | Held, list[str]]]:
    """Each row's image and sentences. A row without an image keeps its place."""
    if not frame.size:
        return []
    column, text = find_image_columns(frame, {}).image, column_for("text", frame.columns)
    if with_text and text is None:
        raise InputError(f"Say what to find with text=, or give the {frame.kind} a column text.")
    images, sentences = list[str | Held](), list[list[str]]()
    for number, row in enumerate(frame.rows()):
        images.append(image_in(row[column], f"Row {number} of the column '{column}'"))
        own = row[text] if text and with_text else []
        sentences.append([str(s) for s in (own if isinstance(own, list) else [own]) if s])
        if with_text and not sentences[-1]:
            raise InputError(f"Row {number} of the {frame.kind} has no sentence in '{text}'.")
    paths = {at: image for at, image in enumerate(images) if isinstance(image, str)}
    for at, file in zip(
        paths, PathFinder(frame.kind).find([*paths.values()], "image"), strict=True
    ):
        images[at] = file or UnreadableImage(column, "its row has no image")
    return [*zip(images, sentences, strict=True)]


class PathFinder:
    """Finds files as for a table that lies in the working directory."""

    def __init__(self, kind: str) -> None:
        self._table = Path(kind)
        # Any file below these could be taken for a missing one, after a long search.
        is_wide = Path.cwd() in (Path.home(), Path(Path.cwd().anchor))
        survey = Survey.of_tree(Tree.of_paths(Path(), [])) if is_wide else Survey(Path())
        self._around = Surroundings(survey)

    def find(self, cells: Sequence[str], role: str, split: str = "") -> list[str]:
        """A cell that leads to no file stays as it is."""
        finder = FileFinder(self._table, cells, self._around, role, split)
        found = [cell and (finder.find(cell) or cell) for cell in cells]
        pairs = zip(cells, found, strict=True)
        moved = ((c, f) for c, f in pairs if Path(c).expanduser().parent != Path(f).parent)
        if example := next((pair for pair in moved if pair[0] != pair[1]), None):
            log.warning(
                f"The {self._table}'s '{example[0]}' is taken to be {example[1]}, and so on."
            )
        return found


def _column(frame: Frame, name: str) -> str:
    for column in frame.columns:
        if column_key(column) == column_key(name):
            return column
    hint = suggestion(name, frame.columns) or f" It has {listing(frame.columns, 12)}."
    raise InputError(f"The {frame.kind} has no column '{name}'.{hint}")


def _is_path(cell: object) -> bool:
    return isinstance(cell, str | os.PathLike)


def _is_grid(cell: object) -> bool:
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], list)


def _is_image(cell: Any, name: str) -> bool:
    if _is_grid(cell):  # Pixels as Arrow holds them. Polygons are lists of lists too.
        is_usual = column_key(name) in _GRID_NAMES
        return is_usual and len({len(row) for row in cell if isinstance(row, list)}) == 1
    return is_in_memory(cell) and "box" not in name.lower() and getattr(cell, "ndim", 2) >= 2
