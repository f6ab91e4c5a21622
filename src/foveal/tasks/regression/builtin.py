"""builtin:areas: drawn scenes, each with the percentage of it that its shapes cover."""

from pathlib import Path

import numpy as np

from foveal.data.builtin import write_images, write_table
from foveal.data.drawn import SIDE, Scene, draw_splits
from foveal.data.stores.arrays import ImageArray
from foveal.tasks.regression.samples import RegressionSamples


def read_areas() -> dict[str, RegressionSamples]:
    return draw_splits("builtin:areas", _with_areas)


def write_split(samples: RegressionSamples, folder: Path, split: str) -> None:
    rows = zip(write_images(samples, folder, split), samples.targets[:, 0].tolist(), strict=True)
    write_table(folder / f"{split}.csv", ("image", *samples.names), rows)


def _with_areas(images: ImageArray, scenes: list[Scene]) -> RegressionSamples:
    pixels = np.array([[sum(shape.mask.sum() for shape in scene.shapes)] for scene in scenes])
    return RegressionSamples(images, pixels * 10_000 // SIDE**2 / 100, ("area",))
