"""The views whose maps are stored, and the crops of them that the light head trains on."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from foveal.data.images.decode import UnreadableImage
from foveal.data.loading.dataset import BatchDataset, Loaded, Request
from foveal.engine.config import Precision
from foveal.rng import derive
from foveal.tasks.detection.data.samples import CLASS
from foveal.tasks.detection.datasets import AugmentedImages
from foveal.tasks.detection.views import padded
from foveal.training.dense.stored_maps import Extractor, StoredCrops

CROP = 192
"""A step learns more from many small crops than from a few whole images."""

_ON_OBJECTS, _JITTER = 0.7, 0.35


class ImageViews(BatchDataset):
    """Each image plain, and then augmented."""

    def __init__(self, dataset: AugmentedImages, count: int) -> None:
        self._dataset, self._count = dataset, count

    def __len__(self) -> int:
        return len(self._dataset) * self._count

    def name(self, index: int) -> str:
        return self._dataset.name(index // self._count)

    def load(self, request: Request) -> Loaded:
        shape = self._dataset.framing.preprocessing.shape
        pixels, unreadable = np.zeros((len(request.indices), *shape, 3), np.uint8), {}
        for row, number in zip(pixels, request.indices.tolist(), strict=True):
            try:
                row[:] = self._dataset.pixels(*self._source(number))
            except UnreadableImage as error:
                unreadable[number] = error.reason
        boxes = padded([*map(self.targets, request.indices.tolist())])
        return Loaded({"image": torch.from_numpy(pixels), "boxes": boxes}, unreadable)

    def targets(self, number: int) -> Tensor:
        return self._dataset.targets(*self._source(number))

    def _source(self, number: int) -> tuple[int, int | None]:
        index, view = divmod(number, self._count)
        return index, derive(0, "view", index, view) if view else None


class BoxCrops(StoredCrops):
    """Loads what `AugmentedImages` does, and a list of "features".

    Most crops are moved to an object, of any image. A rare class is drawn more often than its
    share, and a crowded image less often.
    """

    def __init__(
        self,
        dataset: AugmentedImages,
        views: int,
        extractor: Extractor,
        precision: Callable[[], Precision],
    ) -> None:
        self._views, samples = ImageViews(dataset, views), dataset.samples
        super().__init__(self._views, views, 3, CROP, extractor, precision)
        self._shape = extractor.shape
        self._usual_count = dataset.usual_count * math.prod(self.size) / math.prod(self._shape)
        labels, self._owners = samples.objects[:, CLASS].astype(int), samples.owners
        self._rarity = np.bincount(labels, minlength=len(samples.classes)).clip(min=1) ** -0.5
        odds = self._rarity[labels] / np.sqrt(np.bincount(self._owners)[self._owners])
        self._cumulative = np.cumsum(odds) / odds.sum()

    def load(self, request: Request) -> Loaded:
        views, unreadable = self.draw_views(request)
        crops, targets = zip(*(self._draw_crop(*view) for view in views), strict=True)
        image, *maps = (torch.stack(each) for each in zip(*crops, strict=True))
        batch = {"image": image, "boxes": padded([*targets]), "features": maps}
        return Loaded(batch | {"usual_count": self._usual_count}, unreadable)

    def _draw_crop(self, number: int, rng: np.random.Generator) -> tuple[list[Tensor], Tensor]:
        size, whole = np.array(self.size), np.array(self._shape[::-1])
        if is_aimed := rng.random() < _ON_OBJECTS:
            owner = self._owners[np.searchsorted(self._cumulative[:-1], rng.random())]
            aimed = int(owner) * self._count + number % self._count
            number = number if aimed in self.stored.unreadable else aimed
        targets = self._views.targets(number)
        centres, centre = (targets[:, :2] + targets[:, 2:4]).numpy() / 2, rng.random(2) * whole
        if is_aimed and len(targets):
            odds = self._rarity[targets[:, CLASS].long().numpy()]
            centre = (
                rng.choice(centres, p=odds / odds.sum()) + rng.uniform(-1, 1, 2) * _JITTER * size
            )
        corner = (np.round((centre - size / 2) / self.grid) * self.grid).clip(0, whole - size)
        left, top = corner.astype(int).tolist()
        # A box is not cut with the crop: the tokens inside it have seen all of the object.
        own = targets[((corner <= centres) & (centres <= corner + size)).all(1)]
        return self.cut(self.entry(number), (left, top)), own - torch.tensor(
            [left, top, left, top, 0]
        )
