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
HIT, FALSE_ALARM, IGNORED = 1, 0, -1


def is_scored(objects: Objects) -> NDArray[np.bool_]:
    """For each range and object, whether it is a hit or a miss there."""
    return _is_in_range(objects[:, AREA]) & np.isin(objects[:, KIND], PLAIN)


def match(detections: Detections, objects: Objects) -> tuple[NDArray[np.int8], NDArray[np.int32]]:
    """Each detection's outcome, and its object or -1. Both are (detections, RANGES, IOUS)."""
    found, scored = detections.astype(np.float64), is_scored(objects)
    partners = np.full((len(found), len(RANGES), len(IOUS)), -1, np.int32)
    is_taken = np.zeros((len(RANGES), len(IOUS), len(objects)), np.bool_)
    _match(found, np.ascontiguousarray(objects), np.ascontiguousarray(scored), is_taken, partners)
    is_hit = np.c_[scored, np.zeros(len(RANGES), bool)][np.arange(len(RANGES))[:, None], partners]
    in_range = _is_in_range((found[:, 2:4] - found[:, :2]).prod(1))
    is_false = (partners < 0) & in_range.T[..., None]
    return np.select([is_hit, is_false], [HIT, FALSE_ALARM], IGNORED).astype(np.int8), partners


def _is_in_range(areas: NDArray[np.float64]) -> NDArray[np.bool_]:
    return (RANGES[:, :1] <= areas) & (areas <= RANGES[:, 1:])


@njit(cache=True)
def _match(found: Any, objects: Any, scored: Any, is_taken: Any, partners: Any) -> None:
    near, ious = np.empty(len(objects), np.int32), np.empty(len(objects))
    for row in range(len(found)):
        count = 0
        for number in range(len(objects)):
            near[count], ious[count] = number, _iou(found[row], objects[number])
            count += ious[count] >= IOUS[0]
        for size in range(len(RANGES)):
            for level in range(len(IOUS)):
                best, partner = 0.0, -1
                for at in range(count):
                    number = near[at]
                    # An object that is scored beats one that is not, and then the closer wins.
                    merit = ious[at] + scored[size, number]
                    if (
                        ious[at] >= IOUS[level]
                        and merit >= best
                        and not is_taken[size, level, number]
                    ):
                        best, partner = merit, number
                partners[row, size, level] = partner
                if partner >= 0 and objects[partner, KIND] != CROWD:
                    is_taken[size, level, partner] = True


@njit(cache=True)
def _iou(box: Any, other: Any) -> Any:
    """0 with another class. With a crowd, the share of the box that lies in it."""
    width = min(box[2], other[2]) - max(box[0], other[0])
    height = min(box[3], other[3]) - max(box[1], other[1])
    if width <= 0 or height <= 0 or box[CLASS] != other[CLASS]:
        return 0.0
    union = (box[2] - box[0]) * (box[3] - box[1])
    if other[KIND] != CROWD:
        union += (other[2] - other[0]) * (other[3] - other[1]) - width * height
    return width * height / union
