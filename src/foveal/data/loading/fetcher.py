"""What runs in a loader worker, and how datasets and batches travel to and from it."""

import io
import multiprocessing
import pickle
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeAlias

from torch.utils.data import Dataset

from foveal.data.loading.dataset import BatchDataset, Request
from foveal.errors import FovealError, RunError, first_line

Order: TypeAlias = tuple[int, Request] | bytes | None
"""A dataset's number and what to load from it, or a further dataset, pickled, or nothing to do."""

# A larger dataset is better shared by a fork than copied into each worker.
_MOST_BYTES_SENT = 2**26


class Fetcher(Dataset[Any]):
    """Answers a request with a `Loaded`, or a `FovealError` for the main process to raise."""

    def __init__(self, datasets: Iterable[BatchDataset]) -> None:
        self._datasets = list(datasets)
        self._inboxes: list[Connection] = []

    def __getitem__(self, order: Order) -> Any:
        if isinstance(order, bytes):
            self._datasets.append(pickle.loads(order))
        if not isinstance(order, tuple):
            return ()
        number, request = order
        try:
            return _Packed(self._datasets[number].load(request))
        except FovealError as error:
            # Raised in a worker, it would come back with a traceback in its message.
            return error

    def __reduce__(self) -> tuple[Callable[[Connection], "Fetcher"], tuple[Connection]]:
        """Sends the datasets from a thread: `spawn` hangs on over 64 kB if the worker dies."""
        inbox, outbox = multiprocessing.Pipe(duplex=False)
        self._inboxes.append(inbox)  # It must still be open when the worker is started.
        pickled = ForkingPickler.dumps(self._datasets)
        threading.Thread(target=_send, args=(outbox, pickled), daemon=True).start()
        return _receive, (inbox,)


def pickled_for_worker(dataset: BatchDataset) -> bytes | None:
    """For one worker that is already running. None if the dataset is large or does not pickle."""
    file = _SmallFile()
    try:
        ForkingPickler(file, pickle.HIGHEST_PROTOCOL).dump(dataset)
    except Exception:  # A `__reduce__` can fail in any way, and a fork needs none.
        return None
    return file.getvalue()


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES_SENT:
            raise OverflowError
        return super().write(data)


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


def _receive(inbox: Connection) -> Fetcher:
    with inbox:
        return Fetcher(inbox.recv())
