"""Chooses the samples of each training step, from the seed and the step alone."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from foveal.data.loading.dataset import Request
from foveal.rng import derive, derive_each

_POSITIONS_AT_ONCE = 4096


class StepSampler:
    """Epoch e is a permutation keyed by (seed, e), and the epochs are concatenated.

    A step takes the next `batch_size` positions, across an epoch's end if need be, so every
    step is full and resuming needs no state but the step.
    """

    def __init__(
        self, count: int, seed: int, repeats: int = 1, balance: NDArray[np.int64] | None = None
    ) -> None:
        """Each sample comes `repeats` times in a row, and each label in `balance` equally often."""
        self.count = count
        self.seed = seed
        self._repeats = repeats
        self._labels = balance
        self._latest_epoch = (-1, np.empty(0, dtype=np.int64))

    def indices(self, start: int, stop: int) -> NDArray[np.int64]:
        """Returns the samples at these positions, counted across epochs."""
        parts = []
        while start < stop:
            epoch, offset = divmod(start, self.count)
            parts.append(self._order(epoch)[offset : offset + stop - start])
            start += len(parts[-1])
        return np.concatenate(parts)

    def requests(
        self, steps: range, batch_size: int, offsets: range, micro_batch: int
    ) -> Iterator[Request]:
        """Yields each step's micro-batches, which begin at `offsets` in its global batch."""
        # NumPy's cost is in the calls, so many steps are prepared at once.
        stride = max(1, _POSITIONS_AT_ONCE // batch_size)
        for first in steps[::stride]:
            chunk = range(first, min(first + stride, steps.stop))
            start, stop = chunk.start * batch_size, chunk.stop * batch_size
            indices = self.indices(start, stop)
            keys = derive_each(self.seed, "sample", np.arange(start, stop))
            for step in chunk:
                step_key = derive(self.seed, "step", step)
                for offset in offsets:
                    row = step * batch_size + offset - start
                    rows = slice(row, row + micro_batch)
                    yield Request(indices[rows], keys[rows], step_key)

    def _order(self, epoch: int) -> NDArray[np.int64]:
        if self._latest_epoch[0] != epoch:
            self._latest_epoch = (epoch, self._draw_order(epoch))
        return self._latest_epoch[1]

    def _draw_order(self, epoch: int) -> NDArray[np.int64]:
        order = self._permutation(f"epoch {epoch}", self.count)
        if self._labels is not None:
            order = self._balanced(order, self._labels, epoch)
        return order.repeat(self._repeats)[: self.count]

    def _balanced(
        self, order: NDArray[np.int64], labels: NDArray[np.int64], epoch: int
    ) -> NDArray[np.int64]:
        """Draws classes equally often. A sample repeats only once its class is used up."""
        by_class = order[np.argsort(labels[order], kind="stable")]
        _, starts, sizes = np.unique(labels[by_class], return_index=True, return_counts=True)
        rounds, turns = np.divmod(self._permutation(f"turns {epoch}", self.count), len(sizes))
        classes = self._permutation(f"classes {epoch}", len(sizes))[turns]
        return by_class.take((starts[classes] + rounds % sizes[classes]).astype(np.int64))

    def _permutation(self, purpose: str, count: int) -> NDArray[np.int64]:
        # Sorting our own keys keeps the order the same under every version of NumPy.
        return np.argsort(derive_each(self.seed, purpose, np.arange(count)), kind="stable")
