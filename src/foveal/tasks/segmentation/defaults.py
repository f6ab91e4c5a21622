"""The size, the views and the length that suit a set of masks."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from foveal.config.fields import Fields
from foveal.data.images.decode import Pixels, UnreadableImage
from foveal.tasks.segmentation.config import GRID
from foveal.tasks.segmentation.data.legend import IGNORE
from foveal.tasks.segmentation.data.samples import SegmentationSamples
from foveal.training.dense.plan import Plan, Planner

_TILE, _LARGEST_WHOLE = 448, 1.5 * 448**2
_OVERHANG = 1.25
_THINNEST = 12
_MASKS_MEASURED, _LONGEST_MEASURED = 32, 2048
_ONE_SIDED, _FEWEST_SIGHTINGS = 0.95, 10


@dataclass(frozen=True)
class MaskStatistics(Planner):
    count: int
    area: float
    """Of a typical image, as is `aspect`."""
    aspect: float
    total_area: float
    thickness: float
    """Of the thinner classes' shapes, in pixels."""
    is_symmetric: bool
    """False if a class keeps to the left or to the right, which a flip would confuse."""

    @classmethod
    def of(cls, samples: SegmentationSamples) -> Self:
        widths, heights = samples.sizes.T.astype(float)
        shapes = []
        for index in range(0, len(samples), 1 + len(samples) // _MASKS_MEASURED):
            try:
                shapes.append(_measure(samples.mask(index), len(samples.legend.names)))
            except UnreadableImage:
                continue
        areas, outlines, sides = np.reshape(shapes, (-1, 3, len(samples.legend.names))).swapaxes(
            0, 1
        )
        has_outline = outlines.sum(0) > 0
        thicknesses = 2 * areas.sum(0)[has_outline] / outlines.sum(0)[has_outline]
        sightings = (areas > 0).sum(0)
        is_sided = np.abs(sides.sum(0)) >= np.maximum(_FEWEST_SIGHTINGS, _ONE_SIDED * sightings)
        return cls(
            len(samples),
            float(np.median(widths * heights)),
            float(np.median(widths / heights)),
            float((widths * heights).sum()),
            float(np.quantile(thicknesses, 0.1, method="lower")) if has_outline.any() else math.inf,
            not is_sided.any(),
        )

    def needed_area(self, zoom: float) -> float:
        return self.area * min(1, zoom * _THINNEST / self.thickness) ** 2

    def steps(self, pixels: float) -> int:
        # More pixels need more steps, but each of them fewer passes.
        return max(300, round(900 * math.sqrt(pixels / 50e6)))

    def pixels_of(self, plan: Plan) -> float:
        tiled = _OVERHANG * self.total_area / self.area
        images = tiled if plan.area > _LARGEST_WHOLE else self.count
        return plan.area * images * plan.views

    def size_fields(self, plan: Plan, tiles: bool | None = None) -> Fields:
        width, height = math.sqrt(plan.area * self.aspect), math.sqrt(plan.area / self.aspect)
        if not (plan.area > _LARGEST_WHOLE if tiles is None else tiles):
            shrink = math.sqrt(min(1, _LARGEST_WHOLE / plan.area))
            shape = _on_grid(height * shrink), _on_grid(width * shrink)
            return {"image_size": shape, "segmentation.tiles": False}
        return {
            "image_size": (_tile_side(height), _tile_side(width)),
            "segmentation.tiles": True,
            "segmentation.scale": round(min(16, math.sqrt(plan.area / self.area)), 3) or 0.001,
        }


def _measure(mask: Pixels, classes: int) -> list[np.ndarray]:
    """Each class's area, the length of its outline, and its side: -1 for left and 1 for right."""

    def count(values: Pixels, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(values.ravel(), weights, IGNORE)[:classes]

    step = 1 + max(mask.shape) // _LONGEST_MEASURED
    mask = mask[::step, ::step]
    outline = sum(
        count(each[first != second])
        for first, second in ((mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1]))
        for each in (first, second)
    )
    offsets = np.tile(np.linspace(-1, 1, mask.shape[1]), len(mask))
    area = count(mask)
    centres = count(mask, offsets) / np.maximum(1, area)
    return [area * step**2, np.multiply(outline, step), np.sign(centres) * (abs(centres) > 0.02)]


def _on_grid(side: float) -> int:
    return GRID * max(1, round(side / GRID))


def _tile_side(side: float) -> int:
    """So that a whole number of tiles covers a typical image with little to spare."""
    return GRID * math.ceil(side / math.ceil(side / _TILE) / GRID)
