"""Loads this rank's micro-batches, step after step."""

import time
from collections.abc import Generator, Iterator

from foveal.data.loading.dataset import BatchDataset, Loaded
from foveal.data.loading.loader import load_batches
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
        self._workers = workers
        self._batches: Generator[Loaded] | None = None
        self._next = (-1, -1)

    def micro_batches(self, step: int) -> Iterator[MicroBatch]:
        """Yield a step's micro-batches. Prefetching restarts if steps come out of order."""
        first = self.group.rank * self.local_batch_size
        offsets = range(first, first + self.local_batch_size, self.micro_batch)
        if self._batches is None or self._next != (step, self.micro_batch):
            self.close()
            requests = self.sampler.requests(
                range(step, self.steps), self.batch_size, offsets, self.micro_batch
            )
            self._batches = load_batches(self.source, requests, self._workers, self.group.device)
        self._next = (-1, -1)
        step_key = derive(self.sampler.seed, "curvature", step)
        for offset in offsets:
            started = time.perf_counter()
            batch, unreadable = next(self._batches)
            self.seconds_waited += time.perf_counter() - started
            self.unreadable.update(unreadable)
            key = derive(self.sampler.seed, "micro-batch", step, offset // self.micro_batch)
            yield MicroBatch(batch, key, step_key, 1 / len(offsets), is_last=offset == offsets[-1])
        self._next = (step + 1, self.micro_batch)

    def sample_names(self, step: int) -> list[str]:
        """Return the names of a step's samples on all ranks."""
        indices = self.sampler.indices(step * self.batch_size, (step + 1) * self.batch_size)
        return [self.source.name(index) for index in indices.tolist()]

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
            self._batches = None
