"""YOLO's text files: a class and a centred box, or a class and a polygon, in each row."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from foveal.data.limits import LABEL_BYTES, require_size
from foveal.data.problems import Problems
from foveal.data.stores.files import ImageFiles
from foveal.data.survey.photo_finder import sidecars
from foveal.data.survey.survey import Survey
from foveal.errors import InputError
from foveal.files import read_text
from foveal.tasks.detection.data.source import Box, Labels, Source, around, read_each
from foveal.tasks.detection.data.yolo_config import YoloConfig
from foveal.tasks.detection.data.yolo_names import MOST_CLASSES, name_classes


def yolo_source(survey: Survey, config: YoloConfig | None) -> Source:
    read = partial(_read, has_keypoints=config is not None and "kpt_shape" in config.entries)
    if config is None:
        source = Source.of_sidecars("YOLO", survey, ".txt", read)
    else:
        source = _as_configured(survey, config, read)
    name_classes(source, survey, config)
    return source


def _as_configured(
    survey: Survey, config: YoloConfig, read: Callable[[Path, Problems], Labels]
) -> Source:
    problems, root, files = Problems(), survey.tree.root, {config.path: "train"}
    elsewhere = dict(sidecars(survey, range(len(survey.tree)), ".txt", Problems()))
    listed: dict[str, dict[Path, Path | None]] = {}
    for split, entries in config.splits.items():
        if None not in (places := [*map(config.locate, entries)]):
            files |= dict.fromkeys(filter(None, places), split)
            images = [image for place in filter(None, places) for image in config.images(place)]
        else:
            missing = entries[places.index(None)]
            lack = f"its {split} images, {missing}, are not found"
            images = [root / survey.tree.paths[n] for n in survey.tree.splits.get(split, ())]
            # Roboflow lists every split, also one that it did not export.
            is_optional = split == "test" or (split == "val" and missing.startswith("../"))
            if not (images or is_optional):
                raise InputError(f"{config.path} cannot be used: {lack}. Correct that path.")
            problems.tell(
                config.path, lack + f", so those in {split} folders are taken" * bool(images)
            )
            if not images:
                continue
        numbers = survey.numbers_at(Path(), map(str, images)).tolist()
        listed[split] = {
            image: _label_file(image) or elsewhere.get(number)
            for image, number in zip(images, numbers, strict=True)
        }
    for split in [*listed.keys() - {"train"}]:
        if listed[split] == listed.get("train"):
            problems.tell(config.path, f"its {split} images are the training images, so not used")
            del listed[split]
    if not any(listed.get("test", {}).values()):
        listed.pop("test", None)
    paths, labels, splits = list[str](), list[Labels](), list[str | None]()
    for split, own in listed.items():
        found = read_each(f"{config.path} ({split})", [*own.values()], read, problems)
        paths += [os.path.relpath(image, root) for at, image in enumerate(own) if at in found]
        labels += found.values()
        splits += [split] * len(found)
    images_found = ImageFiles.of(root, (path.replace(os.sep, "/") for path in paths))
    return Source("YOLO", images_found, labels, splits, problems, files=files, is_final=True)


def _label_file(image: Path) -> Path | None:
    """Under labels/ in place of the last images/, or else beside the image."""
    beside = image.with_suffix(".txt")
    head, found, tail = f"/{beside.as_posix()}".rpartition("/images/")
    places = [Path(f"{head}/labels/{tail}"[1:])] * bool(found)
    return next(filter(os.path.isfile, [*places, beside]), None)


def _read(path: Path, problems: Problems, has_keypoints: bool) -> Labels:
    require_size(path, LABEL_BYTES)
    boxes = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            boxes += [_box(line.split(), f"line {number}", has_keypoints)] if line.strip() else []
        except ValueError:
            how = "it is not a class's number and then a box or a polygon"
            problems.note(path, f"line {number} is left out: {how}")
    return Labels(path, boxes, is_relative=True)


def _box(cells: Sequence[str], place: str, has_keypoints: bool) -> Box:
    label, *values = map(float, cells)
    if not (label.is_integer() and 0 <= label < MOST_CLASSES):
        raise ValueError(label)
    if len(values) < 6 or has_keypoints:  # A fifth is a detector's confidence.
        x, y, width, height = values[:4]
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    else:
        corners = around(values[::2], values[1::2])
    return Box(str(int(label)), corners, place)
