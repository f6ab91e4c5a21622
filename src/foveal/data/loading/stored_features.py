"""A frozen backbone's features of a fixed set of views, each computed once."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.data.loading.dataset import BatchDataset, Request, in_order
from foveal.data.loading.loader import Loader
from foveal.data.token_store import KEY_BYTES, TokenStore
from foveal.distributed import DistContext


class StoredFeatures:
    """Call `fill` first.

    Args:
        views: Gives each view's pixels as "image", whatever the request's keys.
        extract: Gives the features of uint8 images. It always gets `chunk` of them, so that an
            image's bits do not depend on which others were missing from the store.
    """

    def __init__(
        self,
        views: BatchDataset,
        store: TokenStore,
        extract: Callable[[Tensor], Tensor],
        chunk: int,
    ) -> None:
        self.views, self.store, self._extract, self._chunk = views, store, extract, chunk
        self._keys = np.zeros((len(views), KEY_BYTES), np.uint8)
        self.unreadable: dict[int, str] = {}

    def fill(self, loader: Loader, workers: int, dist: DistContext) -> Iterator[int]:
        """Store what is missing. Ranks take turns, and all yield each round's number of images."""
        requests = [*self._requests()]
        own = requests[dist.rank :: dist.size]
        with closing(loader.batches(self.views, own, workers)) as batches:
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

    def batches_of(self, dist: DistContext) -> int:
        """How many batches `fill` loads on this rank."""
        return len([*self._requests()][dist.rank :: dist.size])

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

    def features_of(self, pixels: Tensor) -> Tensor:
        """Those of at most `chunk` views, found by their pixels."""
        keys = [*map(self.store.key, pixels.numpy())]
        rows = [row for row in map(self.store.get, keys) if row is not None]
        is_stored = len(rows) == len(keys)
        return torch.from_numpy(np.stack(rows) if is_stored else self._compute(pixels, keys))

    def _requests(self) -> Iterable[Request]:
        return in_order(len(self.views), self._chunk)

    def _compute(self, pixels: Tensor, keys: list[bytes]) -> NDArray[np.floating]:
        padding = pixels.new_zeros(self._chunk - len(pixels), *pixels.shape[1:])
        features = self._extract(torch.cat([pixels, padding]))[: len(pixels)].cpu().numpy()
        for key, row in zip(keys, features, strict=True):
            self.store.put(key, row)
        return features
