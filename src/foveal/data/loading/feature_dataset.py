"""A frozen backbone's features in place of images, each computed once."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Self

import numpy as np
import torch
from torch import Tensor

from foveal.data.loading.dataset import BatchDataset, Loaded, Request, replace_unreadable
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.loading.stored_features import StoredFeatures
from foveal.data.token_store import TokenStore
from foveal.rng import derive_each, uniforms


class Views(BatchDataset):
    """Every view of every image: first all as evaluation sees them, then augmented ones."""

    def __init__(self, images: ImageDataset, count: int = 1) -> None:
        self.count, self.augmented = count, images
        self.plain = ImageDataset(
            images.images, images.labels, images.preprocessing, None, images.cache
        )

    def __len__(self) -> int:
        return self.count * len(self.plain)

    def load(self, request: Request) -> Loaded:
        """A request must stay in one view. No view depends on the seed, so runs share them."""
        view, indices = np.divmod(request.indices, len(self.plain))
        source = self.augmented if view[0] else self.plain
        return source.load(Request(indices, derive_each(int(view[0]), "view", indices)))

    def requests(self, size: int) -> Iterator[Request]:
        images = len(self.plain)
        for first in range(0, len(self), images):
            for start in range(first, first + images, size):
                indices = np.arange(start, min(start + size, first + images))
                yield Request(indices, indices.astype(np.uint64))


class FeatureDataset(StoredFeatures, BatchDataset):
    """A training sample is one of its image's views, drawn by its key."""

    suits_workers = False
    views: Views

    def __init__(
        self,
        views: Views,
        store: TokenStore,
        extract: Callable[[Tensor], Tensor],
        chunk: int,
        is_training: bool,
    ) -> None:
        super().__init__(views, store, extract, chunk)
        self._is_training = is_training

    def __len__(self) -> int:
        return len(self.views.plain)

    def name(self, index: int) -> str:
        return self.views.plain.name(index)

    def load(self, request: Request) -> Loaded:
        used, unreadable = replace_unreadable(self, request, self.unreadable, self._is_training)
        views = (uniforms(request.keys, "view", 1)[:, 0] * self.views.count).astype(np.int64)
        labels = torch.from_numpy(self.views.plain.labels[used])
        return Loaded(
            {"image": self.features(views * len(self) + used), "label": labels}, unreadable
        )

    def plain(self) -> Self:
        """The same stored features, as evaluation would load them."""
        plain = copy(self)
        plain.views, plain._is_training = Views(self.views.augmented), False
        return plain

    def _requests(self) -> Iterator[Request]:
        return self.views.requests(self._chunk)
