"""The tiles whose maps are stored, and the crops of them that a light decoder trains on."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from foveal.data.images.decode import UnreadableImage
from foveal.data.loading.dataset import BatchDataset, Loaded, Request
from foveal.engine.config import Precision
from foveal.rng import derive
from foveal.tasks.segmentation.config import SegmentationConfig
from foveal.tasks.segmentation.crops import draw_corner
from foveal.tasks.segmentation.datasets import TileDataset
from foveal.training.dense.stored_maps import Extractor, StoredCrops

CROP = 128
"""A step learns more from many small crops than from a few whole tiles."""


class TileViews(BatchDataset):
    """Each tile plain and then augmented. With 4 channels, the last of "image" is the mask."""

    def __init__(self, dataset: TileDataset, count: int, channels: int) -> None:
        self._tiles, self._augmented = dataset.tiles, dataset.augmented
        self._count, self._channels = count, channels

    def __len__(self) -> int:
        return len(self._tiles) * self._count

    def name(self, index: int) -> str:
        return self._tiles.name(index // self._count)

    def load(self, request: Request) -> Loaded:
        shape = self._tiles.tiling.preprocessing.shape
        pixels, unreadable = np.zeros((len(request.indices), *shape, 4), np.uint8), {}
        for row, number in zip(pixels, request.indices.tolist(), strict=True):
            tile, view = divmod(number, self._count)
            try:
                key = derive(0, "view", tile, view)
                pair = self._augmented(tile, key) if view else self._tiles.plain(tile)
                row[..., :3], row[..., 3] = pair
            except UnreadableImage as error:
                unreadable[number] = error.reason
        return Loaded({"image": torch.from_numpy(pixels[..., : self._channels].copy())}, unreadable)


class MaskCrops(StoredCrops):
    """Loads "image", "mask" and a list of "features"."""

    def __init__(
        self,
        dataset: TileDataset,
        views: int,
        extractor: Extractor,
        precision: Callable[[], Precision],
        config: SegmentationConfig,
    ) -> None:
        super().__init__(TileViews(dataset, views, 4), views, 4, CROP, extractor, precision)
        self._config = config

    def load(self, request: Request) -> Loaded:
        views, unreadable = self.draw_views(request)
        crops = (self._draw_crop(*view) for view in views)
        pixels, *maps = (torch.stack(each) for each in zip(*crops, strict=True))
        image, mask = pixels[..., :3].contiguous(), pixels[..., 3].contiguous()
        return Loaded({"image": image, "mask": mask, "features": maps}, unreadable)

    def _draw_crop(self, number: int, rng: np.random.Generator) -> list[Tensor]:
        entry = self.entry(number)
        mask = entry[0][..., 3].numpy()
        return self.cut(entry, draw_corner(mask, self.size, self._config, rng, self.grid))
