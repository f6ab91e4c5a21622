"""A segmentation model as a teacher, and the tiles of unlabelled images that it is shown."""

import numpy as np
from torch import Tensor

from foveal.data.config import AugmentConfig, Preprocessing
from foveal.data.images.decode import Pixels
from foveal.data.images.lazy import LazyImage
from foveal.inference.teacher import Teacher
from foveal.models.dense import resize
from foveal.tasks.segmentation.config import TileConfig
from foveal.tasks.segmentation.tiling import Tiling, cut


class MaskTeacher(Teacher):
    """Answers with each pixel's logits, in the student's class order."""

    def answer(self, output: Tensor) -> Tensor:
        return output.float().index_select(1, self.columns)

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """The mean over the student's pixels."""
        maps = student, resize(teacher, student.shape[2:])
        return super().divergence(*(each.permute(0, 2, 3, 1).flatten(0, 2) for each in maps))


def random_tile(
    config: TileConfig,
    image: LazyImage,
    preprocessing: Preprocessing,
    augment: AugmentConfig,
    key: int,
) -> Pixels:
    """A tile from anywhere in the image, at the scale of evaluation."""
    tiling, rng = Tiling(preprocessing, config), np.random.default_rng(key)
    pixels = tiling.scale(image)
    room = np.subtract(pixels.shape[1::-1], tiling.tile).clip(0)
    left, top = rng.integers(room + 1).tolist()
    tile = cut(pixels, (left, top), tiling.tile)
    return tile[:, ::-1].copy() if rng.random() < (augment.flip or 0) else tile
