"""Turns requests into batches on the device, in order, with or without worker processes."""

import warnings
from collections.abc import Generator, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader

from foveal.data.fetcher import Fetcher
from foveal.data.source import Loaded, Request, Source
from foveal.data.workers import Supervisor, holding_signals, leave_signals_to_parent
from foveal.errors import FovealError


def load_batches(
    source: Source, requests: Iterable[Request], workers: int, device: torch.device
) -> Generator[Loaded]:
    workers = workers if source.suits_workers else 0
    if workers == 0 and device.type == "cpu":
        yield from map(source.load, requests)
        return
    with warnings.catch_warnings(), holding_signals() if workers else nullcontext():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            Fetcher(source),
            batch_size=None,
            sampler=requests,
            collate_fn=_unchanged,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            worker_init_fn=leave_signals_to_parent,
            # Without its own, the loader would draw from the generator that dropout uses.
            generator=torch.Generator(),
        )
        batches = iter(loader)
    with Supervisor(batches) if workers else nullcontext():
        for loaded in batches:
            if isinstance(loaded, FovealError):
                raise loaded
            yield Loaded(to_device(loaded.batch, device), loaded.unreadable)


def to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        # Only pinned memory is safe to copy from without waiting.
        return batch.to(device, non_blocking=device.type == "cuda")
    if isinstance(batch, Mapping):
        return {key: to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        moved = [to_device(value, device) for value in batch]
        return type(batch)(*moved) if hasattr(batch, "_fields") else type(batch)(moved)
    return batch


def _unchanged(value: Any) -> Any:
    return value
