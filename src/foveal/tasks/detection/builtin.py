"""builtin:boxes: drawn scenes, with a box around each shape."""

from pathlib import Path

import numpy as np

from foveal.data.builtin import write_images
from foveal.data.drawn import KINDS, SIDE, Scene, Shape, draw_splits
from foveal.data.stores.arrays import ImageArray
from foveal.tasks.detection.data.samples import PLAIN, DetectionSamples, ragged


def read_boxes() -> dict[str, DetectionSamples]:
    return draw_splits("builtin:boxes", _with_boxes)


def write_split(samples: DetectionSamples, folder: Path, split: str) -> None:
    """In YOLO's layout."""
    files = write_images(samples, folder, f"{split}/images")
    (labels := folder / split / "labels").mkdir()
    for file, objects in zip(files, samples.targets, strict=True):
        with (labels / f"{Path(file).stem}.txt").open("w") as text:
            for x0, y0, x1, y1, kind, *_ in objects:
                box = (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0
                print(int(kind), *(f"{value / SIDE:.6f}" for value in box), file=text)
    (folder / "classes.txt").write_text("".join(f"{name}\n" for name in KINDS))


def _with_boxes(images: ImageArray, scenes: list[Scene]) -> DetectionSamples:
    return DetectionSamples(
        images,
        ragged(np.array([*map(_object, scene.shapes)], np.float64) for scene in scenes),
        {name: number for number, name in enumerate(KINDS)},
        np.full((len(scenes), 2), SIDE),
    )


def _object(shape: Shape) -> tuple[int, ...]:
    columns, rows = (np.flatnonzero(shape.mask.any(axis)).tolist() for axis in (0, 1))
    x0, y0, x1, y1 = columns[0], rows[0], columns[-1] + 1, rows[-1] + 1
    return x0, y0, x1, y1, shape.kind, PLAIN, (x1 - x0) * (y1 - y0)
