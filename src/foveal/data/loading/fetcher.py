"""Carries a source to a loader worker and its batches back, without a way to wait for ever."""

import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch.utils.data import Dataset, get_worker_info

from foveal.data.loading.dataset import BatchDataset, Request
from foveal.errors import FovealError, RunError, first_line


class Fetcher(Dataset[Any]):
    """Gives the loading process a `Loaded`, or a `FovealError` for it to raise."""

    def __init__(self, source: BatchDataset) -> None:
        self._source = source
        self._inboxes: list[Connection] = []

    def __getitem__(self, request: Request) -> Any:
        try:
            loaded = self._source.load(request)
            return loaded if get_worker_info() is None else _Packed(loaded)
        except FovealError as error:
            # Raised in a worker, it would come back with a traceback in its message.
            return error

    def __reduce__(self) -> tuple[Callable[[Connection], "Fetcher"], tuple[Connection]]:
        """`spawn` waits for ever to send over 64 kB to a worker that dies as it starts."""
        inbox, outbox = Pipe(duplex=False)
        self._inboxes.append(inbox)  # It must still be open when the worker is started.
        pickled = ForkingPickler.dumps(self._source)
        threading.Thread(target=_send, args=(outbox, pickled), daemon=True).start()
        return _receive, (inbox,)


class _Packed:
    """Pickled here, because the worker's queue drops what it fails to pickle and carries on."""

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
