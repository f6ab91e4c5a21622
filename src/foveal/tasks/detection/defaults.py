"""The size, the views and the length that suit a set of boxes."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from foveal.config.fields import Fields
from foveal.tasks.detection.data.samples import CLASS, DetectionSamples
from foveal.tasks.detection.models.create import GRID
from foveal.training.dense.plan import Plan, Planner

TOO_SMALL = 6
"""The side in the model's input below which an object is rarely found."""

_SMALL_SIDE, _SMALL_SHARE = 24, 0.1
"""The smallest objects, by this share, should have this side in the model's input."""
_MOST_ENLARGED, _LARGEST_AREA = 1.5, 1024**2
_ASPECTS = np.geomspace(1 / 4, 4, 49)
_ONE_SIDED, _FEWEST_SIGHTINGS = 0.95, 10


@dataclass(frozen=True)
class BoxStatistics(Planner):
    count: int
    area: float
    """Of a typical image."""
    aspect: float
    """Of the input that the images fill best."""
    small_side: float
    """Of the small objects, in an input of one pixel."""
    is_symmetric: bool
    """False if a class keeps to the left or to the right, which a flip would confuse."""

    @classmethod
    def of(cls, samples: DetectionSamples) -> Self:
        objects, sizes = samples.objects, samples.sizes.astype(float)
        aspects, labels = sizes[:, 0] / sizes[:, 1], objects[:, CLASS].astype(int)
        aspect = min(_ASPECTS, key=lambda each: np.abs(np.log(aspects / each)).sum())
        sides = sides_in(samples, (aspect**-0.5, aspect**0.5))
        # Each class counts alike in the score, so it does here too.
        counts = np.bincount(labels)
        small = np.quantile(sides, _SMALL_SHARE, weights=1 / counts[labels], method="inverted_cdf")
        offsets = np.sign(objects[:, 0] + objects[:, 2] - sizes[samples.owners, 0])
        leaning = np.abs(np.bincount(labels, offsets))
        is_sided = leaning >= np.maximum(_FEWEST_SIGHTINGS, _ONE_SIDED * counts)
        area = float(np.median(sizes.prod(1)))
        return cls(len(samples), area, float(aspect), float(small), not is_sided.any())

    def needed_area(self, zoom: float) -> float:
        most = min(_LARGEST_AREA, self.area * _MOST_ENLARGED**2)
        return min(most, (zoom * _SMALL_SIDE / self.small_side) ** 2)

    def pixels_of(self, plan: Plan) -> float:
        return plan.area * self.count * plan.views

    def size_fields(self, plan: Plan) -> Fields:
        sides = math.sqrt(plan.area / self.aspect), math.sqrt(plan.area * self.aspect)
        return {"image_size": tuple(GRID * max(1, round(side / GRID)) for side in sides)}

    def steps(self, pixels: float) -> int:
        # More pixels need more steps, but each of them fewer passes.
        return max(400, round(2000 * math.sqrt(pixels / 64e6)))


def scales_in(samples: DetectionSamples, shape: tuple[float, float]) -> NDArray[np.float64]:
    """The factor by which each image is resized to fit this height and width."""
    return np.divide(shape[::-1], samples.sizes).min(1)  # type: ignore[no-any-return]


def sides_in(samples: DetectionSamples, shape: tuple[float, float]) -> NDArray[np.float64]:
    """The root of each object's area there."""
    areas = (samples.objects[:, 2:4] - samples.objects[:, :2]).prod(1)
    return np.sqrt(areas) * scales_in(samples, shape)[samples.owners]  # type: ignore[no-any-return]
