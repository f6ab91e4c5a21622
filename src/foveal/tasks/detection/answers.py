"""A detector's answer for one image, and the formats that it is written in."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.data.images.codes import Colour
from foveal.files import to_json, writing
from foveal.inference.predictor import Prediction
from foveal.inference.previews import SIDE, Preview
from foveal.inference.responses import Response
from foveal.inference.writers import Drawing
from foveal.reporting.cell_html import Caption
from foveal.tasks.detection.data.coco import image_ids
from foveal.tasks.detection.pictures import Mark, class_colours, draw_boxes

_CORNERS = ("x0", "y0", "x1", "y1")
# On a small picture, more names than this would hide the objects.
_MOST_NAMED = 12


@dataclass(frozen=True)
class DetectionPrediction(Prediction):
    """The objects come in the order of their confidence."""

    boxes: NDArray[np.float32] = field(
        default_factory=lambda: np.zeros((0, 4), np.float32), compare=False
    )
    """A row of x0, y0, x1 and y1 for each, in the upright image's pixels."""
    labels: tuple[str, ...] = ()
    confidences: tuple[float, ...] = ()

    _is_drawn = True

    def objects(self) -> Iterator[tuple[str, float, list[float]]]:
        return zip(self.labels, self.confidences, self.boxes.tolist(), strict=True)

    def records(self) -> Iterator[dict[str, Any]]:
        """A row for each object. An image without any has one row of empty cells."""
        rows: list[Any] = [
            (label, round(confidence, 6), [round(value, 2) for value in box])
            for label, confidence, box in self.objects()
        ]
        for label, confidence, box in rows or [(None, None, [None] * 4)]:
            found = {
                "label": label,
                "confidence": confidence,
                **dict(zip(_CORNERS, box, strict=True)),
            }
            yield {"path": self.path, **found, "error": self.error}

    def drawing(self, image: Image.Image, classes: Sequence[str]) -> Drawing:
        """The picture, and the boxes as a YOLO label file."""
        colours, marks, lines = class_colours(len(classes)), [], []
        for label, confidence, box in self.objects():
            number = classes.index(label)
            marks.append(Mark(box, colours[number], f"{label} {confidence:.2f}"))
            first, last = np.reshape(box, (2, 2)) / image.size
            values = (f"{value:.6f}" for value in (*(first + last) / 2, *(last - first)))
            lines.append(f"{number} {' '.join(values)}\n")
        picture = {"": draw_boxes(image, marks)}
        return Drawing((self.path,), Path(self.path).stem, picture, "".join(lines))

    def _captions(self, colours: Sequence[tuple[str, Colour]]) -> list[Caption]:
        colour_of, counts = dict(colours), Counter(self.labels).most_common()
        lines = [Caption(f"{label}: {count}", colour_of.get(label)) for label, count in counts]
        return lines or [Caption("nothing found")]

    def _draw(self, preview: Preview, colours: Sequence[tuple[str, Colour]]) -> Image.Image:
        colour_of = dict(colours)
        marks = [
            Mark([preview.scale * x for x in box], colour_of[label], f"{label} {confidence:.2f}")
            for label, confidence, box in self.objects()
        ]
        if len(marks) > _MOST_NAMED:
            marks = [mark._replace(text="") for mark in marks]
        return draw_boxes(preview.image, marks, SIDE)


class DetectionResponse(Response):
    boxes: list[tuple[float, float, float, float]]
    """x0, y0, x1 and y1 in the upright image's pixels, the most confident first."""
    labels: list[str]
    """Each box's class."""
    confidences: list[float]
    """For each box, from 0 to 1."""


def write_coco_results(
    predictions: Iterable[DetectionPrediction], ids: dict[str, int], path: Path
) -> Path:
    """An image's id is that of a COCO file nearby, or else its stem, as in COCO itself."""
    known = cache(image_ids)
    with writing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        separator = "["
        for each in predictions:
            source = Path(each.path)
            stem = int(source.stem) if source.stem.isdecimal() else source.stem
            image = {
                "image_id": known(source.parent).get(source.name, stem),
                "file_name": each.path,
            }
            for label, score, (x0, y0, x1, y1) in each.objects():
                bbox = [round(value, 3) for value in (x0, y0, x1 - x0, y1 - y0)]
                found = {"category_id": ids[label], "bbox": bbox, "score": score}
                file.write(f"{separator}\n{to_json(image | found)}")
                separator = ","
        file.write("[]\n" if separator == "[" else "\n]\n")
    return path
