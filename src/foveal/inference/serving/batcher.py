"""Gathers the requests that arrive while the model is busy into its next batch."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from itertools import islice
from queue import Full
from typing import Generic, TypeVar

from foveal.engine.memory import is_out_of_memory

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

_POLL_SECONDS = 0.1


class Batcher(Generic[Item, Result]):
    """Any thread submits, and one calls `run`. Nothing waits for a batch to fill.

    Args:
        work: Yields a result for each item, in order.
        on_error: The result for an item on which `work` raises even when it is alone.
        capacity: The most items that may wait.
    """

    def __init__(
        self,
        work: Callable[[Sequence[Item]], Iterable[Result]],
        on_error: Callable[[Exception], Result],
        batch_size: int,
        capacity: int,
    ) -> None:
        self._work, self._on_error = work, on_error
        self._batch_size, self._capacity = batch_size, capacity
        self._waiting: dict[Future[Result], Item] = {}
        self._arrival = threading.Condition()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, item: Item) -> Future[Result]:
        """Raises queue.Full. Cancelling the future frees the item's place at once."""
        future = Future[Result]()
        future.add_done_callback(self._forget)
        with self._arrival:
            if self.waiting >= self._capacity:
                raise Full
            self._waiting[future] = item
            self._arrival.notify()
        return future

    def run(self, should_go_on: Callable[[], bool]) -> None:
        while should_go_on():
            self._run(self._take())

    def _forget(self, future: Future[Result]) -> None:
        with self._arrival:
            self._waiting.pop(future, None)

    def _take(self) -> list[tuple[Future[Result], Item]]:
        with self._arrival:
            # With a timeout, as a signal does not always end the wait.
            self._arrival.wait_for(lambda: self._waiting, _POLL_SECONDS)
            taken = [*islice(self._waiting.items(), self._batch_size)]
            for future, _ in taken:
                del self._waiting[future]
        return [(future, item) for future, item in taken if future.set_running_or_notify_cancel()]

    def _run(self, batch: Sequence[tuple[Future[Result], Item]]) -> None:
        """A batch that fails is tried again in halves, so that only the item at fault fails."""
        if not batch:
            return
        try:
            results = self._work([item for _, item in batch])
            for (future, _), result in zip(batch, results, strict=True):
                future.set_result(result)
            return
        except Exception as error:
            left = [each for each in batch if not each[0].done()]
            if len(batch) == 1 and left:
                left.pop()[0].set_result(self._on_error(error))
            elif is_out_of_memory(error) and 1 < len(batch) <= self._batch_size:
                self._batch_size = len(batch) // 2
                log.warning(f"Out of memory, so batches now hold at most {self._batch_size}.")
        # Outside the handler, where the traceback no longer holds the failed pass's tensors.
        self._run(left[: len(left) // 2])
        self._run(left[len(left) // 2 :])
