"""Matches one image's detections to its objects, exactly as pycocotools does but compiled."""

from typing import Any, TypeAlias

import numpy as np
from numba import njit
from numpy.typing import NDArray

from foveal.tasks.detection.data.samples import AREA, CLASS, CROWD, KIND, PLAIN, SIZES, Objects

Detections: TypeAlias = NDArray[np.float32]
"""A row for each, the surest first: x0, y0, x1, y1, its class and its confidence."""
CONFIDENCE = 5

IOUS = np.linspace(0.5, 0.95, 10)
RANGES = np.array([(0, 1e10), *SIZES.values()])
"""Of area: all, and then each size."""
MOST_OF_A_CLASS = 100
"""COCO scores no more of an image's detections."""
HIT, FALSE_ALARM, IGNORED = 1, 0, -1


def is_scored(objects: Objects) -> NDArray[np.bool_]:
    """For each range and object, whether it is a hit or a miss there."""
    return _is_in_range(objects[:, AREA]) & (objects[:, KIND] == PLAIN)


def match(detections: Detections, objects: Objects) -> tuple[NDArray[np.int8], NDArray[np.int32]]:
    """Each detection's outcome, and its object or -1. Both are (detections, RANGES, IOUS)."""
    found, scored = detections.astype(np.float64), is_scored(objects)
    outcomes = np.full((len(found), len(RANGES), len(IOUS)), IGNORED, np.int8)
    partners = np.full(outcomes.shape, -1, np.int32)
    in_range = _is_in_range((found[:, 2] - found[:, 0]) * (found[:, 3] - found[:, 1]))
    _match(found, np.ascontiguousarray(objects), in_range, scored, outcomes, partners)
    return outcomes, partners


def _is_in_range(areas: NDArray[np.float64]) -> NDArray[np.bool_]:
    return (RANGES[:, :1] <= areas) & (areas <= RANGES[:, 1:])


@njit(cache=True)
def _match(
    found: Any, objects: Any, in_range: Any, scored: Any, outcomes: Any, partners: Any
) -> None:
    is_taken = np.zeros((len(RANGES), len(IOUS), len(objects)), np.bool_)
    near, ious = np.empty(len(objects), np.int32), np.empty(len(objects))
    for row, box in enumerate(found):
        if (found[:row, CLASS] == box[CLASS]).sum() >= MOST_OF_A_CLASS:
            continue
        count = 0
        for number, other in enumerate(objects):
            if other[CLASS] == box[CLASS] and (iou := _iou(box, other)) >= IOUS[0]:
                near[count], ious[count], count = number, iou, count + 1
        for size, level in np.ndindex(len(RANGES), len(IOUS)):
            # An object that is scored beats one that is not, and then the closer wins.
            best, partner = (False, IOUS[level]), -1
            for at in range(count):
                number = near[at]
                is_free = not is_taken[size, level, number] or objects[number, KIND] == CROWD
                if is_free and ious[at] >= IOUS[level] and (scored[size, number], ious[at]) >= best:
                    best, partner = (scored[size, number], ious[at]), number
            if partner >= 0:
                is_taken[size, level, partner], partners[row, size, level] = True, partner
                outcomes[row, size, level] = HIT if best[0] else IGNORED
            elif in_range[size, row]:
                outcomes[row, size, level] = FALSE_ALARM


@njit(cache=True)
def _iou(box: Any, other: Any) -> Any:
    """With a crowd, the share of the box that lies in it."""
    width = min(box[2], other[2]) - max(box[0], other[0])
    height = min(box[3], other[3]) - max(box[1], other[1])
    if width <= 0 or height <= 0:
        return 0.0
    union = (box[2] - box[0]) * (box[3] - box[1])
    if other[KIND] != CROWD:
        union += (other[2] - other[0]) * (other[3] - other[1]) - width * height
    return width * height / union
