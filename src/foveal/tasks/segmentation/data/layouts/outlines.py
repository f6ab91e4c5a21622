"""What the layouts of named outlines share: the numbering of their classes, and the drawing."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from foveal.data.images.masks import CocoMask
from foveal.data.names import folded
from foveal.data.problems import Problems
from foveal.data.survey.survey import Survey
from foveal.tasks.segmentation.data.layouts.photo_finder import PhotoFinder
from foveal.tasks.segmentation.data.masks import Stored

BACKGROUND = "background"


def class_numbers(names: Iterable[str]) -> dict[str, int]:
    """Numbers the names in their order. What no outline covers is the background, 0."""
    numbers = {BACKGROUND: 0}
    for name in names:
        is_background = folded(name).strip("_") == BACKGROUND
        numbers.setdefault(name, 0 if is_background else max(numbers.values()) + 1)
    return numbers


def class_names(numbers: dict[str, int]) -> list[str]:
    return [BACKGROUND, *(name for name, number in numbers.items() if number)]


def draw(size: tuple[int, int], layers: Iterable[tuple[int, CocoMask]]) -> Stored:
    """Draws each class's outlines, the largest first, so that a lesion shows on its leaf."""
    bitmaps = [(value, mask.open()) for value, mask in layers]
    keys = np.zeros(bitmaps[0][1].shape if bitmaps else size[::-1], np.int32)
    for value, bitmap in sorted(bitmaps, key=lambda layer: -np.count_nonzero(layer[1])):
        keys[bitmap] = value
    return Stored(keys)


def sidecars(
    survey: Survey, photos: Iterable[int], suffix: str, problems: Problems
) -> Iterator[tuple[int, Path]]:
    """The files of this kind that are named for an image, each with that image's number."""
    finder, seen = PhotoFinder(survey, photos), set[int]()
    for folder, names in survey.annotations.sidecars.items():
        for name in sorted(name for name in names if name.lower().endswith(suffix)):
            path, stem = survey.tree.path_of(folder) / name, folded(name).removesuffix(suffix)
            found = finder.find(stem, folder) or finder.find(
                stem.rpartition(".")[0] or stem, folder
            )
            if len(found) == 1 and found[0] not in seen:
                seen.add(found[0])
                yield found[0], path
            else:
                problems.note(path, "it is not the only file for one image, so it is left out")
