"""Loads this rank's micro-batches, step after step."""

import time
from collections.abc import Generator, Iterator
from copy import deepcopy

from foveal.data.loading.dataset import BatchDataset, Loaded
from foveal.data.loading.loader import Loader
from foveal.data.loading.sampler import StepSampler
from foveal.distributed import DistContext
from foveal.engine.step import MicroBatch
from foveal.rng import derive


class MicroBatchIterator:
    """Splits this rank's contiguous slice of each global batch into micro-batches."""

    def __init__(
        self,
        source: BatchDataset,
        sampler: StepSampler,
        group: DistContext,
        loader: Loader,
        *,
        steps: int,
        batch_size: int,
        micro_batch: int,
        workers: int,
    ) -> None:
        self.source = source
        self.sampler = sampler
        self.steps = steps
        self.batch_size = batch_size
        self.micro_batch = micro_batch
        self.local_batch_size = batch_size // group.size
        self.seconds_waited = 0.0
        self.unreadable: dict[int, str] = {}
        self.group = group
        self._loader = loader
        self._workers = workers
        self._rehearsed: Loaded | None = None
        self._batches: Generator[Loaded] | None = None
        self._next = (-1, -1)

    def micro_batches(self, step: int) -> Iterator[MicroBatch]:
        """Yield a step's micro-batches. Prefetching restarts if steps come out of order."""
        batches, offsets = self._from(step), self._offsets
        self._next = (-1, -1)
        for offset in offsets:
            yield self._micro_batch(self._take(batches).batch, step, offset)
        self._next = (step + 1, self.micro_batch)

    def rehearsal(self, step: int) -> MicroBatch:
        """A copy of the step's first micro-batch, which stays loaded for the step itself."""
        self._rehearsed = self._take(self._from(step))
        return self._micro_batch(deepcopy(self._rehearsed.batch), step, self._offsets[0])

    def sample_names(self, step: int) -> list[str]:
        """Return the names of a step's samples on all ranks."""
        indices = self.sampler.indices(step * self.batch_size, (step + 1) * self.batch_size)
        return [self.source.name(index) for index in indices.tolist()]

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
        self._batches = self._rehearsed = None

    @property
    def _offsets(self) -> range:
        first = self.group.rank * self.local_batch_size
        return range(first, first + self.local_batch_size, self.micro_batch)

    def _from(self, step: int) -> Iterator[Loaded]:
        if self._batches is None or self._next != (step, self.micro_batch):
            self.close()
            requests = self.sampler.requests(
                range(step, self.steps), self.batch_size, self._offsets, self.micro_batch
            )
            self._batches = self._loader.batches(self.source, requests, self._workers)
            self._next = (step, self.micro_batch)
        return self._batches

    def _take(self, batches: Iterator[Loaded]) -> Loaded:
        started, expected, self._next = time.perf_counter(), self._next, (-1, -1)
        loaded, self._rehearsed = self._rehearsed or next(batches), None
        self._next = expected  # Only now, because a pass that has raised cannot go on.
        self.seconds_waited += time.perf_counter() - started
        self.unreadable.update(loaded.unreadable)
        return loaded

    def _micro_batch(self, batch: object, step: int, offset: int) -> MicroBatch:
        seed, offsets = self.sampler.seed, self._offsets
        key = derive(seed, "micro-batch", step, offset // self.micro_batch)
        step_key = derive(seed, "curvature", step)
        return MicroBatch(batch, key, step_key, 1 / len(offsets), is_last=offset == offsets[-1])
