"""Turns requests into batches on the device, in order, with or without worker processes."""

import multiprocessing
import pickle
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from foveal.data.loading.dataset import BatchDataset, Loaded, Request
from foveal.data.loading.spawning import can_reach_workers, starting_workers
from foveal.data.loading.workers import holding_signals, leave_signals_to_parent, supervise
from foveal.data.shared_memory import using_shared_memory
from foveal.errors import FovealError, RunError, first_line


def load_batches(
    dataset: BatchDataset, requests: Iterable[Request], workers: int, device: torch.device
) -> Generator[Loaded]:
    if not (workers and dataset.suits_workers and can_reach_workers(dataset)):
        for loaded in map(dataset.load, requests):
            yield loaded if device.type == "cpu" else _pin_and_move(loaded, device)
        return
    with _start_workers(dataset, requests, workers, pin_memory=device.type == "cuda") as batches:
        for loaded in batches:
            if isinstance(loaded, FovealError):
                raise loaded
            yield Loaded(to_device(loaded.batch, device), loaded.unreadable)


def to_device(batch: Any, device: torch.device) -> Any:
    # Only CUDA is safe to copy to without waiting.
    return _map_tensors(lambda t: t.to(device, non_blocking=device.type == "cuda"), batch)


def _start_workers(
    dataset: BatchDataset, requests: Iterable[Request], workers: int, pin_memory: bool
) -> AbstractContextManager[Iterator[Any]]:
    with (
        warnings.catch_warnings(),
        holding_signals(),
        starting_workers(dataset),
        using_shared_memory(),
    ):
        # Fails first if shared memory is full: a half-built loader prints a traceback as it goes.
        multiprocessing.Lock()
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            _Fetcher(dataset),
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


class _Fetcher(Dataset[Any]):
    """Runs in a worker. Returns a `Loaded`, or a `FovealError` for the main process to raise."""

    def __init__(self, dataset: BatchDataset) -> None:
        self._dataset = dataset
        self._inboxes: list[Connection] = []

    def __getitem__(self, request: Request) -> Any:
        try:
            loaded = self._dataset.load(request)
            return loaded if get_worker_info() is None else _Packed(loaded)
        except FovealError as error:
            # Raised in a worker, it would come back with a traceback in its message.
            return error

    def __reduce__(self) -> tuple[Callable[[Connection], "_Fetcher"], tuple[Connection]]:
        """Sends the dataset from a thread: `spawn` hangs on over 64 kB if the worker dies."""
        inbox, outbox = multiprocessing.Pipe(duplex=False)
        self._inboxes.append(inbox)  # It must still be open when the worker is started.
        pickled = ForkingPickler.dumps(self._dataset)
        threading.Thread(target=_send, args=(outbox, pickled), daemon=True).start()
        return _receive, (inbox,)


class _Packed:
    """Pickles a batch at once, because the worker's queue silently drops what fails to pickle."""

    def __init__(self, value: Any) -> None:
        try:
            self._pickled = bytes(ForkingPickler.dumps(value))
        except (RuntimeError, OSError) as error:
            raise RunError(
                f"A loader worker could not hand over a batch: {first_line(error)}. If shared "
                "memory is full, enlarge it (Docker's --shm-size) or use fewer --workers."
            ) from error

    def __reduce__(self) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
        return pickle.loads, (self._pickled,)


def _send(outbox: Connection, pickled: memoryview) -> None:
    with outbox, suppress(BrokenPipeError):
        outbox.send_bytes(pickled)


def _receive(inbox: Connection) -> _Fetcher:
    with inbox:
        return _Fetcher(inbox.recv())
