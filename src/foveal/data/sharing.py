"""Reads the data on rank 0, and sends the other ranks what it found."""

import io
import pickle
from collections.abc import Callable
from functools import cache
from typing import Any

from foveal.data.names import Names
from foveal.data.reader import Reader, S
from foveal.data.run_data import RunData
from foveal.distributed import DistContext


def read_on_main(
    read: Callable[[], RunData[S]], reader: Reader[S], dist: DistContext, has_folds: bool = False
) -> RunData[S]:
    """Every rank gets the samples with all the hashes that a run asks of them, or the error.

    They travel through the job's process group, so no disk or cache need be shared.
    """
    if dist.size == 1:
        return read()
    read = cache(read)

    def message() -> bytes | None:
        found = read()
        _ = found.fingerprint  # Like the identities, it stays with what it was found for.
        if found.val is None or has_folds:
            found.train.images.identities()
        try:
            _Sender(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(found)
        except (pickle.PicklingError, TypeError, AttributeError):
            return None  # Another package's task may have samples that cannot be sent.
        return file.getvalue()

    sent = dist.on_main(message, is_slow=True)
    if sent is None:
        return dist.patiently(read)
    return read() if dist.is_main else _Receiver(sent, reader).load()


class _Sender(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        return "reader" if isinstance(value, Reader) else None

    def reducer_override(self, value: Any) -> Any:
        # For loader workers, names are pickled through this machine's shared memory.
        return (Names, value.arrays) if isinstance(value, Names) else NotImplemented


class _Receiver(pickle.Unpickler):
    def __init__(self, message: bytes, reader: Reader[Any]) -> None:
        super().__init__(io.BytesIO(message))
        self._reader = reader

    def persistent_load(self, _: str) -> Reader[Any]:
        return self._reader
