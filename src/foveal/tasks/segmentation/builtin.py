"""builtin:masks: drawn scenes, with each pixel's kind of shape."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.data.builtin import write_images
from foveal.data.drawn import KINDS, SIDE, Scene, draw_splits
from foveal.data.stores.arrays import ImageArray
from foveal.tasks.segmentation.data.legend import Legend
from foveal.tasks.segmentation.data.masks import Mask, Stored
from foveal.tasks.segmentation.data.samples import SegmentationSamples

_CLASSES = ("background", *KINDS)


@dataclass(frozen=True, eq=False)
class _DrawnMask(Mask):
    name: str
    classes: NDArray[np.uint8]

    def open(self, size: tuple[int, int]) -> Stored:
        return Stored(self.classes)

    def stamp(self) -> object:
        return self.name

    def digest(self) -> bytes:
        return self.classes.tobytes()

    def __str__(self) -> str:
        return self.name


def read_masks() -> dict[str, SegmentationSamples]:
    return draw_splits("builtin:masks", _with_masks)


def write_split(samples: SegmentationSamples, folder: Path, split: str) -> None:
    files = write_images(samples, folder, f"{split}/images")
    (masks := folder / split / "masks").mkdir()
    for index, file in enumerate(files):
        mask = Image.fromarray(samples.mask(index))
        mask.putpalette([level for colour in samples.legend.colours for level in colour])
        mask.save(masks / Path(file).name)
    (folder / "classes.txt").write_text("".join(f"{name}\n" for name in _CLASSES))


def _with_masks(images: ImageArray, scenes: list[Scene]) -> SegmentationSamples:
    masks = np.zeros((len(scenes), SIDE, SIDE), np.uint8)
    for mask, scene in zip(masks, scenes, strict=True):
        for shape in scene.shapes:
            mask[shape.mask] = 1 + shape.kind
    return SegmentationSamples(
        images,
        np.array([np.bincount(mask.ravel(), minlength=len(_CLASSES)) for mask in masks]),
        Legend.of_names(_CLASSES),
        tuple(_DrawnMask(images.name(index), mask) for index, mask in enumerate(masks)),
        sizes=np.full((len(scenes), 2), SIDE),
        orientations=np.ones(len(scenes), np.int64),
    )
