"""Threads for passes over the data, used while they pay."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic, thread_time
from typing import Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREADS = 16
_TRIAL_SECONDS = 0.05
_TRIALS_SHARE = 0.02


class Threads:
    """Works in threads while the work mostly waits, as for a network disk or a cold one.

    Where the system has the files in memory, threads would only fight over the GIL. So now and then
    some items are done in the caller's thread, and timed.
    """

    def __init__(self, count: int = THREADS, always: bool = False) -> None:
        """`always` is for work that releases the GIL for long, such as hashing photos."""
        self._pool, self._ahead = ThreadPoolExecutor(count), 2 * count
        self._until = float("inf") if always else 0.0
        self._elapsed = self._busy = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yields the results in order, and works only a little ahead."""
        pending = deque[Future[R]]()
        for item in items:
            is_threaded = monotonic() < self._until
            while len(pending) > self._ahead * is_threaded:
                yield pending.popleft().result()
            if is_threaded:
                pending.append(self._pool.submit(work, item))
            else:
                yield self._timed(work, item)
        while pending:
            yield pending.popleft().result()

    def _timed(self, work: Callable[[T], R], item: T) -> R:
        started, busy = monotonic(), thread_time()
        result = work(item)
        self._elapsed += monotonic() - started
        self._busy += thread_time() - busy
        if self._elapsed > _TRIAL_SECONDS:
            if self._busy < self._elapsed / 4:
                self._until = monotonic() + self._elapsed / _TRIALS_SHARE
            self._elapsed = self._busy = 0.0
        return result


def in_threads(
    work: Callable[[T], R], items: Iterable[T], count: int = THREADS, always: bool = False
) -> Iterator[R]:
    with Threads(count, always) as threads:
        yield from threads.map(work, items)


def chunks(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
