"""COCO's polygons and run lengths, drawn as class masks."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from foveal.data.coco import CocoFile, Instance, find_instances, image_folders, split_of
from foveal.data.images.masks import CocoMask
from foveal.data.problems import Problems
from foveal.data.stores.files import ImageFiles
from foveal.data.survey.survey import Survey
from foveal.tasks.segmentation.data.layouts.outlines import class_names, class_numbers, draw
from foveal.tasks.segmentation.data.layouts.source import Source
from foveal.tasks.segmentation.data.masks import Mask, Stored


@dataclass(frozen=True, slots=True)
class _Outlines(Mask):
    file: Path
    layers: tuple[tuple[int, CocoMask], ...]

    def open(self, size: tuple[int, int]) -> Stored:
        return draw(size, self.layers)

    def stamp(self) -> object:
        return self.digest()

    def digest(self) -> bytes:
        return hashlib.sha256(repr(self.layers).encode()).digest()

    def __str__(self) -> str:
        return str(self.file)


def find_coco_files(survey: Survey) -> list[Path]:
    return find_instances(survey.path) or [survey.path / n for n in survey.annotations.coco_files]


def coco_source(survey: Survey, files: Sequence[Path]) -> Source:
    """A listed image without annotations is all background."""
    problems, root = Problems(), survey.tree.root
    listed: list[str] = []
    found: dict[tuple[str, str], tuple[Path, dict[str, CocoMask]]] = {}
    for file in files:
        coco = CocoFile(file, image_folders(file), problems).require_outlines()
        listed += coco.categories
        # A file that is given alone is meant, whatever its name.
        split, start = (
            "train" if survey.is_file else split_of(file),
            os.path.relpath(coco.folder, root),
        )
        if not (masks := _masks_by_image(coco)):
            problems.note(file, "it has no outlines, so its images are left out")
        for name, own in masks.items():
            path = os.path.normpath(Path(start, name))
            found.setdefault((path, split), (file, {}))[1].update(own)
    used = {name for _, own in found.values() for name in own}
    numbers = class_numbers(name for name in listed if name in used)
    return Source(
        "COCO instances",
        ImageFiles.of(root, [path for path, _ in found]),
        [
            _Outlines(file, tuple((numbers[name], mask) for name, mask in own.items()))
            for file, own in found.values()
        ],
        [split if len(files) > 1 or split != "train" else None for _, split in found],
        problems,
        class_names(numbers),
        {file: split_of(file) for file in files},
    )


def _masks_by_image(coco: CocoFile) -> dict[str, dict[str, CocoMask]]:
    """Each category's mask. An image that lost all its outlines is left out, not background."""
    members: dict[str, dict[str, list[Instance]]] = {}
    for each in coco.instances():
        members.setdefault(each.image.file, {}).setdefault(each.category, []).append(each)
    masks = {}
    for image in coco.images if members else ():
        categories = members.get(image.file, {})
        own = {name: mask for name, each in categories.items() if (mask := coco.mask(each))}
        if image.file and (own or not categories):
            masks[image.file] = own
    return masks
