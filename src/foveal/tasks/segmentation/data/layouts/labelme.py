"""LabelMe's files, whose classes are numbered by name over the whole set."""

import base64
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from foveal.data.images.decode import UnreadableImage, opening
from foveal.data.limits import PIXELS, TABLE_BYTES, require_size
from foveal.data.names import normal_name
from foveal.data.problems import Problems
from foveal.data.progress import with_progress
from foveal.data.survey.annotations import opening_of
from foveal.data.survey.photo_finder import sidecars
from foveal.data.survey.survey import Survey
from foveal.errors import InputError, first_line
from foveal.files import read_json, read_text
from foveal.tasks.segmentation.data.layouts.outlines import class_names, class_numbers
from foveal.tasks.segmentation.data.layouts.source import Source
from foveal.tasks.segmentation.data.masks import Mask, Stored

_LINE_WIDTH = 10
"""As in LabelMe's own conversion, where it is also the diameter of a point."""
_FEWEST_POINTS = {"polygon": 3, "point": 1} | dict.fromkeys(
    ("rectangle", "circle", "line", "linestrip", "mask"), 2
)
_FARTHEST = 10**6
_NAMES_FILE = "label_names.txt"


class _Shape(NamedTuple):
    label: str
    kind: str
    points: list[tuple[float, float]]
    bitmap: bytes
    """A PNG of what a shape of the kind "mask" covers."""


@dataclass(frozen=True, slots=True)
class _Shapes(Mask):
    file: Path
    size: tuple[int, int] | None
    shapes: Sequence[tuple[int, _Shape]]

    def open(self, size: tuple[int, int]) -> Stored:
        canvas = Image.new("I", self.size or size)
        for value, shape in self.shapes:
            self._draw(ImageDraw.Draw(canvas), shape, value)
        return Stored(np.asarray(canvas))

    def stamp(self) -> object:
        return self.digest()

    def digest(self) -> bytes:
        return hashlib.sha256(ascii((self.size, self.shapes)).encode()).digest()

    def __str__(self) -> str:
        return str(self.file)

    def _draw(self, pen: ImageDraw.ImageDraw, shape: _Shape, value: int) -> None:
        points, (xs, ys) = shape.points, zip(*shape.points, strict=True)
        match shape.kind:
            case "polygon":
                pen.polygon(points, value, value)
            case "rectangle":
                pen.rectangle((min(xs), min(ys), max(xs), max(ys)), value)
            case "circle":
                pen.circle(points[0], math.dist(*points[:2]), value)
            case "point":
                pen.circle(points[0], _LINE_WIDTH / 2, value)
            case "mask":
                with opening(self.file, shape.bitmap) as image:
                    covered = Image.fromarray(np.asarray(image.convert("L")) > 0)
                pen.bitmap((int(min(xs)), int(min(ys))), covered, value)
            case _:
                pen.line(points, value, _LINE_WIDTH)


@dataclass(frozen=True, slots=True)
class _Renumbered(Mask):
    mask: Mask
    values: tuple[int, ...]
    """The set's number for each of the file's own."""

    def open(self, size: tuple[int, int]) -> Stored:
        keys = self.mask.open(size).keys
        if keys.min() < 0 or keys.max() >= len(self.values):
            raise UnreadableImage(str(self), f"it holds values that {_NAMES_FILE} lacks")
        return Stored(np.array(self.values, np.int32)[keys])

    def stamp(self) -> object:
        return self.mask.stamp(), self.values

    def digest(self) -> bytes:
        return self.mask.digest() + repr(self.values).encode()

    def __str__(self) -> str:
        return str(self.mask)


def has_labelme_outlines(survey: Survey) -> bool:
    """Whether the first few of its JSON files hold shapes other than boxes."""
    paths = [
        survey.tree.path_of(folder) / name
        for folder, names in survey.annotations.sidecars.items()
        for name in sorted(names)[:5]
        if name.lower().endswith(".json")
    ]
    texts = (text for path in paths[:20] if b'"shapes"' in (text := opening_of(path)))
    return any(text.count(b'"points"') > text.count(b'"rectangle"') for text in texts)


def labelme_source(survey: Survey, photos: Sequence[int]) -> Source:
    problems, found = Problems(), {}
    paths = dict(sidecars(survey, photos, ".json", problems))
    for photo, path in with_progress(sorted(paths.items()), "reading outlines", len(paths)):
        try:
            found[photo] = _read(path)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError, OSError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
            problems.note(path, f"its image is left out: {cause.rstrip('.')}")
    numbers = class_numbers(sorted({s.label for _, shapes in found.values() for s in shapes}))
    masks = {
        photo: _Shapes(paths[photo], size, [(numbers[shape.label], shape) for shape in shapes])
        for photo, (size, shapes) in found.items()
    }
    source = Source.of_survey("LabelMe outlines", survey, masks, problems)
    source.names, source.files = class_names(numbers), dict.fromkeys(paths.values(), "train")
    return source


def renumber_converted(source: Source) -> None:
    """LabelMe's converter numbers each file's classes anew, and lists them beside the mask."""
    files = [Path(str(mask)).with_name(_NAMES_FILE) for mask in source.masks]
    if len({*files}) < len(files) or not all(map(Path.is_file, files)):
        return
    lists = [[*filter(None, map(_tidy, read_text(file).splitlines()))] for file in files]
    numbers = class_numbers(sorted({name for names in lists for name in names}))
    source.masks = [
        _Renumbered(mask, tuple(numbers[name] for name in names))
        for mask, names in zip(source.masks, lists, strict=True)
    ]
    source.names, source.files = class_names(numbers), dict.fromkeys(files, "train")


def _read(path: Path) -> tuple[tuple[int, int] | None, list[_Shape]]:
    require_size(path, TABLE_BYTES)
    content = read_json(path)
    width, height = (int(content.get(key) or 0) for key in ("imageWidth", "imageHeight"))
    is_sized = min(width, height) > 0 and width * height <= PIXELS
    return (width, height) if is_sized else None, list(map(_shape, content["shapes"]))


def _shape(record: Mapping[str, Any]) -> _Shape:
    label, kind = _tidy(str(record["label"])), record.get("shape_type") or "polygon"
    points = [(float(x), float(y)) for x, y in record["points"]]
    if kind not in _FEWEST_POINTS:
        raise InputError(f"'{label}' is a {kind}, which cannot be drawn")
    if len(points) < _FEWEST_POINTS[kind] or not np.abs(points).max() < _FARTHEST:
        raise InputError(f"the {kind} '{label}' has too few points, or some far outside its image")
    return _Shape(label, kind, points, base64.b64decode(record["mask"]) if kind == "mask" else b"")


def _tidy(name: str) -> str:
    return normal_name(name.strip())
