"""A frozen backbone's features in place of images, each computed once."""

from collections.abc import Callable, Iterator
from contextlib import closing

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.data.loading.dataset import BatchDataset, Loaded, Request, replace_unreadable
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.loading.loader import load_batches
from foveal.data.token_store import KEY_BYTES, TokenStore
from foveal.distributed import DistContext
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


class FeatureDataset(BatchDataset):
    """Call `fill` first. A training sample is one of its image's views, drawn by its key.

    Args:
        extract: Gives the features of uint8 images. It always gets `chunk` of them, so that an
            image's bits do not depend on which others were missing from the store.
    """

    suits_workers = False

    def __init__(
        self,
        views: Views,
        store: TokenStore,
        extract: Callable[[Tensor], Tensor],
        chunk: int,
        is_training: bool,
    ) -> None:
        self.views, self.store, self._extract = views, store, extract
        self._chunk, self._is_training = chunk, is_training
        self._keys = np.zeros((len(views), KEY_BYTES), np.uint8)
        self.unreadable: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self.views.plain)

    def name(self, index: int) -> str:
        return self.views.plain.name(index)

    def fill(self, workers: int, dist: DistContext) -> Iterator[int]:
        """Store what is missing. Ranks take turns, and all yield each round's number of images."""
        requests = [*self.views.requests(self._chunk)]
        own = requests[dist.rank :: dist.size]
        with closing(load_batches(self.views, own, workers, torch.device("cpu"))) as batches:
            for first in range(0, len(requests), dist.size):
                keys, unreadable = list[bytes](), dict[int, str]()
                if first + dist.rank < len(requests):
                    batch, unreadable = next(batches)
                    keys = [self.store.key(pixels) for pixels in batch["image"].numpy()]
                    if missing := [at for at, key in enumerate(keys) if not self.store.has(key)]:
                        self._compute(batch["image"][missing], [keys[at] for at in missing])
                turn = requests[first : first + dist.size]
                for request, (found, bad) in zip(
                    turn, dist.gather((keys, unreadable)), strict=False
                ):
                    self._keys[request.indices] = np.frombuffer(b"".join(found), np.uint8).reshape(
                        -1, KEY_BYTES
                    )
                    self.unreadable |= bad
                yield sum(len(request.indices) for request in turn)

    def load(self, request: Request) -> Loaded:
        used, unreadable = replace_unreadable(self, request, self.unreadable, self._is_training)
        views = (uniforms(request.keys, "view", 1)[:, 0] * self.views.count).astype(np.int64)
        labels = torch.from_numpy(self.views.plain.labels[used])
        return Loaded(
            {"image": self.features(views * len(self) + used), "label": labels}, unreadable
        )

    def features(self, numbers: NDArray[np.int64]) -> Tensor:
        """Those of these entries of `views`. What the store has lost is computed again."""
        rows, missing = np.empty((len(numbers), *self.store.shape), self.store.dtype), []
        for at, number in enumerate(numbers):
            if (found := self.store.get(self._keys[number].tobytes())) is None:
                missing.append(at)
            else:
                rows[at] = found
        for start in range(0, len(missing), self._chunk):
            places = missing[start : start + self._chunk]
            requests = (Request(numbers[[at]], np.zeros(1, np.uint64)) for at in places)
            pixels = torch.cat([self.views.load(request).batch["image"] for request in requests])
            rows[places] = self._compute(pixels, [*map(self.store.key, pixels.numpy())])
        return torch.from_numpy(rows)

    def _compute(self, pixels: Tensor, keys: list[bytes]) -> NDArray[np.floating]:
        padding = pixels.new_zeros(self._chunk - len(pixels), *pixels.shape[1:])
        features = self._extract(torch.cat([pixels, padding]))[: len(pixels)].cpu().numpy()
        for key, row in zip(keys, features, strict=True):
            self.store.put(key, row)
        return features
