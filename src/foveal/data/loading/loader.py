"""Turns requests into batches on the device, in order, with or without worker processes."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from functools import cache
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from foveal.data.loading.dataset import BatchDataset, Loaded, Request
from foveal.data.loading.pool import WorkerPool
from foveal.data.loading.spawning import can_reach_workers


class Loader:
    """Starts its workers when a pass first needs them, and keeps them until it is closed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._expected: list[tuple[BatchDataset, int]] = []
        self._pool: WorkerPool | None = None

    def expect(self, dataset: BatchDataset, batches: int) -> None:
        """Announce a later pass, so that workers start with its dataset, and enough for it."""
        self._expected.append((dataset, batches))

    def batches(
        self, dataset: BatchDataset, requests: Iterable[Request], workers: int
    ) -> Generator[Loaded]:
        rest = iter(requests)
        first = [*islice(rest, workers + 1)]
        requests = chain(first, rest)
        pool = self._pool_for(dataset, len(first), workers)
        for loaded in pool.load(dataset, requests) if pool else map(dataset.load, requests):
            yield Loaded(_prefetch(loaded.batch, self._device), loaded.unreadable)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()

    def _pool_for(self, dataset: BatchDataset, batches: int, workers: int) -> WorkerPool | None:
        """Workers never outnumber the batches, and a single batch is not worth starting one."""
        if not (workers and _suits_workers(dataset)):
            return None
        if self._pool is not None:
            return self._pool if batches > 1 or self._pool.holds(dataset) else None
        passes = [(dataset, batches), *(each for each in self._expected if _suits_workers(each[0]))]
        if (most := max(count for _, count in passes)) > 1:
            datasets = [*{id(each): each for each, _ in passes}.values()]
            self._pool = WorkerPool(min(workers, most), datasets, self._device.type == "cuda")
        return self._pool


def load_batches(
    dataset: BatchDataset, requests: Iterable[Request], workers: int, device: torch.device
) -> Generator[Loaded]:
    """One pass, with workers of its own."""
    with closing(Loader(device)) as loader:
        yield from loader.batches(dataset, requests, workers)


def to_device(batch: Any, device: torch.device) -> Any:
    # Only CUDA is safe to copy to without waiting.
    return map_tensors(lambda t: t.to(device, non_blocking=device.type == "cuda"), batch)


def map_tensors(change: Callable[[Tensor], Tensor], batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, Mapping):
        return {key: map_tensors(change, value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        changed = [map_tensors(change, value) for value in batch]
        return type(batch)(*changed) if hasattr(batch, "_fields") else type(batch)(changed)
    return batch


def _suits_workers(dataset: BatchDataset) -> bool:
    return dataset.suits_workers and can_reach_workers(dataset)


def _prefetch(batch: Any, device: torch.device) -> Any:
    """On CUDA, copy on a side stream, and so while the GPU still works on the step before."""
    if device.type != "cuda":
        return batch if device.type == "cpu" else to_device(batch, device)
    compute, side = torch.cuda.current_stream(device), _side_stream(device)

    def copy(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            return tensor.to(device, non_blocking=True)
        with torch.cuda.stream(side):
            copied = tensor.pin_memory().to(device, non_blocking=True)
        # Or its memory could go to the next copy while the model still reads it.
        copied.record_stream(compute)
        return copied

    batch = map_tensors(copy, batch)
    compute.wait_stream(side)
    return batch


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, because the allocator keeps freed memory apart for each stream."""
    return torch.cuda.Stream(device)
