"""COCO's boxes. Categories are matched between files by name, and keep their first file's ids."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from foveal.data.coco import CocoFile, Instance, find_instances, image_folders, split_of
from foveal.data.problems import Problems
from foveal.data.split_names import split_named_in
from foveal.data.stores.files import ImageFiles
from foveal.data.survey.survey import Survey
from foveal.errors import InputError
from foveal.files import read_json
from foveal.tasks.detection.data.samples import CROWD, PLAIN
from foveal.tasks.detection.data.source import Box, Corners, Labels, Source, around


def find_coco_files(survey: Survey) -> list[Path]:
    return find_instances(survey.path) or [survey.path / n for n in survey.annotations.coco_files]


def coco_source(survey: Survey, files: Sequence[Path]) -> Source:
    """A listed image without annotations is background. A category without any is no class."""
    problems, root = Problems(), survey.tree.root
    found: dict[tuple[str, str], Labels] = {}
    classes: dict[str, int] = {}
    unnamed = {f for f in files if not (split_named_in(f.stem) or split_named_in(f.parent.name))}
    for file in sorted(files, key=lambda file: split_of(file) != "train"):
        if file in unnamed and "train" in map(split_of, {*files} - unnamed):
            problems.note(file, "it is not used, as its name says no split. Put val or test in it")
            continue
        coco = CocoFile(file, image_folders(file), problems)
        if not (instances := [*coco.instances()]) and split_of(file) not in ("train", "val"):
            problems.note(file, "it has no boxes, so its images are left out")
            continue
        # A file that is given alone is meant, whatever its name.
        split = "train" if survey.is_file else split_of(file)
        start, by_image = os.path.relpath(coco.folder, root), {}
        for image in (image for image in coco.images if image.file):
            key = os.path.normpath(Path(start, image.file)), split
            size = image.size and image.size[::-1]
            by_image[image.file] = found.setdefault(key, Labels(file, [], size))
        ids = {}
        for each in instances:
            if (box := _box(each)) is None:
                problems.note(file, f"{each.title} has no box of four numbers, and is left out")
            else:
                by_image[each.image.file].boxes.append(box)
                ids[box.name] = each.record["category_id"]
        for name in (name for name in map(str.strip, coco.categories) if name in ids):
            classes.setdefault(name, _free_id(ids[name], {*classes.values()}))
    return Source(
        "COCO boxes",
        ImageFiles.of(root, [path for path, _ in found]),
        [*found.values()],
        [split if len(files) > 1 or split != "train" else None for _, split in found],
        problems,
        classes,
        {file: split_of(file) for file in files},
    )


def image_ids(folder: Path) -> dict[str, object]:
    """By file name, as a COCO file in the usual places for this folder gives them."""
    tops = (folder, *folder.absolute().parents[:2])
    names = ("_annotations.coco.json", f"annotations/instances_{folder.absolute().name}.json")
    for path in filter(os.path.isfile, (top / name for top in tops for name in names)):
        with suppress(InputError, KeyError, TypeError):
            return {Path(each["file_name"]).name: each["id"] for each in read_json(path)["images"]}
    return {}


def _box(instance: Instance) -> Box | None:
    record, area = instance.record, None
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        area = value if 0 < (value := float(record["area"])) < math.inf else None
    kind = CROWD if str(record.get("iscrowd")).lower() in ("1", "1.0", "true") else PLAIN
    try:
        return Box(instance.category.strip(), _corners(instance), instance.title, kind, area)
    except (KeyError, TypeError, ValueError, OverflowError):
        return None


def _corners(instance: Instance) -> Corners:
    if isinstance(bbox := instance.record.get("bbox"), list) and bbox:
        x, y, width, height = map(float, bbox)
        return x, y, x + width, y + height
    values = [float(value) for polygon in instance.outline for value in polygon]
    return around(values[::2], values[1::2])


def _free_id(written: object, taken: set[int]) -> int:
    with suppress(ValueError, OverflowError):
        if (number := int(float(str(written)))) not in taken:
            return number
    return max(taken, default=0) + 1
