"""Names shared memory when it is what ran out. The system only says "No space left on device"."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from foveal.errors import RunError, first_line

_FULL = (errno.ENOSPC, errno.EFBIG)


@contextmanager
def using_shared_memory() -> Iterator[None]:
    """Wraps code that shares tensors, queues or locks with workers, and writes to no disk."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if not _is_full(error):
            raise
        raise RunError(
            f"Shared memory (/dev/shm) is full: {first_line(error)}. Enlarge it (Docker's "
            "--shm-size), or use --workers 0."
        ) from error


def _is_full(error: OSError | RuntimeError) -> bool:
    if isinstance(error, OSError):
        return error.errno in _FULL
    # torch gives the error's number only in its message.
    return any(first_line(error).endswith(f"({number})") for number in _FULL)
