"""YOLO's text files of polygons, drawn as class masks."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from foveal.data.class_files import ClassFile, find_class_files
from foveal.data.images.masks import CocoMask
from foveal.data.problems import Problems
from foveal.data.progress import with_progress
from foveal.data.survey.photo_finder import sidecars
from foveal.data.survey.survey import Survey
from foveal.errors import InputError
from foveal.files import read_text
from foveal.tasks.segmentation.data.layouts.outlines import (
    class_names,
    class_numbers,
    draw,
)
from foveal.tasks.segmentation.data.layouts.source import Source
from foveal.tasks.segmentation.data.masks import Mask, Stored

_Polygons = list[tuple[int, NDArray[np.float64]]]
"""Each with its class, and its points as fractions of the width and the height."""

_OVERSHOOT = 0.5


@dataclass(frozen=True, slots=True)
class _Outlines(Mask):
    file: str
    polygons: _Polygons

    def open(self, size: tuple[int, int]) -> Stored:
        parts: dict[int, list[list[float]]] = {}
        for value, points in self.polygons:
            parts.setdefault(value, []).append((points * size).ravel().tolist())
        return draw(size, ((value, CocoMask.of(*size[::-1], own)) for value, own in parts.items()))

    def stamp(self) -> object:
        return self.digest()

    def digest(self) -> bytes:
        return hashlib.sha256(repr([(v, p.tolist()) for v, p in self.polygons]).encode()).digest()

    def __str__(self) -> str:
        return self.file


def yolo_source(survey: Survey, photos: Sequence[int]) -> Source:
    """An image without a file is all background, if others in its folder have one."""
    problems, tree = Problems(), survey.tree
    paths = dict(sidecars(survey, photos, ".txt", problems))
    read = with_progress(paths.items(), "reading outlines", len(paths))
    polygons = {photo: _read(path, problems) for photo, path in read}
    ids = {number for own in polygons.values() for number, _ in own or ()}
    if not ids:
        cause = f"{survey.path} holds no outlines, and segmentation cannot train on boxes."
        raise InputError("\n".join([cause, *map(str, problems[:1])]))
    names = _names(ids, survey.remembered(find_class_files), problems)
    numbers, labelled = class_numbers(names.values()), set(map(tree.folder_of, paths))
    masks = {
        photo: _Outlines(
            str(paths.get(photo, survey.images.name(photo))),
            [(numbers[names[number]], points) for number, points in own],
        )
        for photo in photos
        if tree.folder_of(photo) in labelled and (own := polygons.get(photo, [])) is not None
    }
    if bare := masks.keys() - paths.keys():
        problems.tell(survey.path, f"images without a label file are background: {len(bare):,}")
    source = Source.of_survey("YOLO polygons", survey, masks, problems)
    source.names, source.files = class_names(numbers), dict.fromkeys(paths.values(), "train")
    return source


def _read(path: Path, problems: Problems) -> _Polygons | None:
    """None if a row is no polygon, as its object would be learnt as background."""
    polygons = []
    try:
        for number, line in enumerate(read_text(path).splitlines(), 1):
            if line.strip():
                polygons.append(_polygon(number, line))
    except InputError as error:
        problems.note(path, f"{str(error).rstrip('.')}, so its image is left out")
        return None
    return polygons


def _polygon(number: int, line: str) -> tuple[int, NDArray[np.float64]]:
    try:
        label, *values = map(float, line.split())
    except ValueError:
        raise InputError(f"line {number} holds more than numbers") from None
    if len(values) == 4:
        raise InputError(f"line {number} is a box")
    if len(values) < 6 or len(values) % 2 or not (label.is_integer() and label >= 0):
        raise InputError(f"line {number} is not a class and three or more points")
    if not all(-_OVERSHOOT <= value <= 1 + _OVERSHOOT for value in values):
        raise InputError(f"line {number} has points far outside 0 to 1")
    return int(label), np.reshape(values, (-1, 2))


def _names(ids: set[int], class_files: Sequence[ClassFile], problems: Problems) -> dict[int, str]:
    lists = [
        {at if each.value is None else each.value: each.name for at, each in enumerate(f.classes)}
        for f in class_files
    ]
    if fitting := [names for names in lists if ids <= names.keys()]:
        return fitting[0]
    for file in class_files:
        problems.tell(file.path, f"its names are not used, as the ids go up to {max(ids)}")
    return {number: str(number) for number in sorted(ids)}
