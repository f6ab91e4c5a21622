"""Turns requests into batches on the device, in order, with or without worker processes."""

import multiprocessing
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.data import DataLoader

from foveal.data.loading.dataset import BatchDataset, Loaded, Request
from foveal.data.loading.fetcher import Fetcher
from foveal.data.loading.spawning import can_reach_workers, starting_workers
from foveal.data.loading.workers import holding_signals, leave_signals_to_parent, supervise
from foveal.data.shared_memory import using_shared_memory
from foveal.errors import FovealError


def load_batches(
    source: BatchDataset, requests: Iterable[Request], workers: int, device: torch.device
) -> Generator[Loaded]:
    if not (workers and source.suits_workers and can_reach_workers(source)):
        for loaded in map(source.load, requests):
            yield loaded if device.type == "cpu" else _pin_and_move(loaded, device)
        return
    with _start_workers(source, requests, workers, pin_memory=device.type == "cuda") as batches:
        for loaded in batches:
            if isinstance(loaded, FovealError):
                raise loaded
            yield Loaded(to_device(loaded.batch, device), loaded.unreadable)


def to_device(batch: Any, device: torch.device) -> Any:
    # Only CUDA is safe to copy to without waiting.
    return _map_tensors(lambda t: t.to(device, non_blocking=device.type == "cuda"), batch)


def _start_workers(
    source: BatchDataset, requests: Iterable[Request], workers: int, pin_memory: bool
) -> AbstractContextManager[Iterator[Any]]:
    with (
        warnings.catch_warnings(),
        holding_signals(),
        starting_workers(source),
        using_shared_memory(),
    ):
        # Fails first if shared memory is full: a half-built loader prints a traceback as it goes.
        multiprocessing.Lock()
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            Fetcher(source),
            batch_size=None,
            sampler=requests,
            collate_fn=_unchanged,
            num_workers=workers,
            pin_memory=pin_memory,
            worker_init_fn=leave_signals_to_parent,
            # Without its own, the loader would draw from the generator that dropout uses.
            generator=torch.Generator(),
        )
        return supervise(iter(loader))


def _map_tensors(change: Callable[[torch.Tensor], torch.Tensor], batch: Any) -> Any:
    if isinstance(batch, torch.Tensor):
        return change(batch)
    if isinstance(batch, Mapping):
        return {key: _map_tensors(change, value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        changed = [_map_tensors(change, value) for value in batch]
        return type(batch)(*changed) if hasattr(batch, "_fields") else type(batch)(changed)
    return batch


def _pin_and_move(loaded: Loaded, device: torch.device) -> Loaded:
    """DataLoader's own pinning would fail on a tensor that is already on a GPU."""
    batch = loaded.batch
    if device.type == "cuda":
        batch = _map_tensors(lambda t: t.pin_memory() if t.is_cpu else t, batch)
    return Loaded(to_device(batch, device), loaded.unreadable)


def _unchanged(value: Any) -> Any:
    return value
