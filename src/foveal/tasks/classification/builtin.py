"""builtin:figures: one drawn shape in each image, labelled with its kind."""

from foveal.data.builtin import write_class_folders
from foveal.data.drawn import KINDS, Scene, draw_splits
from foveal.data.samples import LabelledSamples
from foveal.data.stores.arrays import ImageArray

write_split = write_class_folders


def read_figures() -> dict[str, LabelledSamples]:
    sizes = {"train": 120, "val": 45, "test": 15}
    return draw_splits("builtin:figures", _labelled, most=1, radii=(18, 40), sizes=sizes)


def _labelled(images: ImageArray, scenes: list[Scene]) -> LabelledSamples:
    return LabelledSamples.named(images, [KINDS[scene.shapes[0].kind] for scene in scenes])
