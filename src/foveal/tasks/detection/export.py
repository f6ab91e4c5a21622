"""A detector as a file of final boxes, and how that is verified and scored."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.tasks.detection.data.samples import CLASS
from foveal.tasks.detection.matching import CONFIDENCE
from foveal.tasks.detection.models.detector import Detector


def final_boxes(model: Detector, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows, (height, width) = model.select(model(images)), images.shape[2:]
    boxes = rows[..., :4].clamp(min=0).minimum(rows.new_tensor([width, height] * 2))
    return boxes, rows[..., CLASS].long(), rows[..., CONFIDENCE]


class ExportedDetector(Detector):
    """A file in the detector's place. It has selected its boxes already, and knows no loss."""

    def __init__(self, file: Callable[[Tensor], list[Tensor]]) -> None:
        super().__init__()
        self._file = file

    def forward(self, images: Tensor, *targets: object) -> dict[str, Tensor]:
        boxes, labels, confidences = self._file(images)
        rows = torch.cat([boxes, labels[..., None], confidences[..., None]], 2)
        return {"rows": rows, "losses": torch.zeros(len(images))}

    def select(self, output: Mapping[str, Tensor]) -> Tensor:
        return output["rows"]


def difference(found: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> float:
    """How far the typical box is from its twin, in fractions of the image and of the confidence.

    Rounding may swap two candidates that are equally sure, so a few have no twin, and the rest need
    not lie in the same rows.
    """
    extent, differences = max(1, expected[0].max()), []

    def rows(boxes: NDArray[Any], labels: NDArray[Any], confidences: NDArray[Any]) -> NDArray[Any]:
        return np.c_[boxes / extent, labels, confidences][confidences > 0]  # type: ignore[no-any-return]

    for ours, theirs in zip(map(rows, *found), map(rows, *expected), strict=True):
        distances = np.abs(ours[:, None] - theirs).max(2)
        differences += [np.median(distances.min(axis, initial=1)) for axis in (0, 1)]
    return float(np.max(differences))
