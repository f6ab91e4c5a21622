"""builtin:scenes: drawn scenes of large shapes, with no labels."""

from pathlib import Path

from foveal.data.builtin import write_images
from foveal.data.drawn import SPLITS, draw_splits
from foveal.data.samples import LabelledSamples


def read_scenes() -> dict[str, LabelledSamples]:
    return draw_splits(
        "builtin:scenes",
        lambda images, _: LabelledSamples.unlabelled(images),
        most=3,
        radii=(20, 38),
        sizes=SPLITS | {"train": 2000},
    )


def write_split(samples: LabelledSamples, folder: Path, split: str) -> None:
    write_images(samples, folder, split)
