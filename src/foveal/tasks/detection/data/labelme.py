"""LabelMe's files. A shape with an area gives the box around it."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foveal.data.limits import TABLE_BYTES, require_size
from foveal.data.names import normal_name
from foveal.data.problems import Problems
from foveal.data.survey.survey import Survey
from foveal.errors import InputError
from foveal.files import read_json
from foveal.tasks.detection.data.source import Box, Labels, Source, around, recorded_size

_WITH_AREA = ("rectangle", "circle", "polygon", "mask", "rotation", "oriented_rectangle")


def labelme_source(survey: Survey) -> Source:
    return Source.of_sidecars("LabelMe", survey, ".json", _read)


def _read(path: Path, problems: Problems) -> Labels:
    require_size(path, TABLE_BYTES)
    content, boxes = read_json(path), []
    if not isinstance(shapes := content.get("shapes"), list):
        raise InputError("it has no list of shapes")
    for number, shape in enumerate(shapes, 1):
        try:
            boxes.append(_box(shape, f"shape {number}"))
        except InputError as error:
            problems.note(path, f"shape {number} is left out: {error}")
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            problems.note(path, f"shape {number} is left out: it lacks a label or its points")
    return Labels(path, boxes, recorded_size(content.get("imageWidth"), content.get("imageHeight")))


def _box(shape: Mapping[str, Any], place: str) -> Box:
    kind, label = shape.get("shape_type") or "polygon", shape["label"]
    if label is None or not (name := normal_name(str(label).strip())):
        raise ValueError(label)
    if kind not in _WITH_AREA:
        raise InputError(f"'{name}' is a {kind}, which has no box")
    points = [(float(x), float(y)) for x, y in shape["points"]]
    if kind == "circle":
        (x, y), rim = points
        radius = math.dist((x, y), rim)
        points = [(x - radius, y - radius), (x + radius, y + radius)]
    return Box(name, around(*zip(*points, strict=True)), place)
