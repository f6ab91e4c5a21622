"""One set of loader workers that serves several passes, such as training and each validation."""

import multiprocessing
import warnings
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader

from foveal.data.loading.dataset import BatchDataset, Loaded, Request
from foveal.data.loading.fetcher import Fetcher, Order, pickled_for_worker
from foveal.data.loading.spawning import starting_workers
from foveal.data.loading.workers import follow_parent, holding_signals, supervise
from foveal.data.shared_memory import using_shared_memory
from foveal.errors import FovealError


@dataclass
class _Pass:
    dataset: int
    """Its place among the pool's."""
    requests: Iterator[Request]
    unsent: deque[Request] = field(default_factory=deque)
    """Taken from `requests`, and next to go to a worker."""
    ready: deque[Loaded | Exception] = field(default_factory=deque)
    sent: int = 0

    def has_unsent(self) -> bool:
        if not self.unsent and (request := next(self.requests, None)) is not None:
            self.unsent.append(request)
        return bool(self.unsent)


class WorkerPool:
    """One endless DataLoader, whose sampler gives the requests of whichever pass is being read.

    A DataLoader answers in order and asks for one more for each answer. So what a paused pass had
    asked for is kept for it, and when a pass has no request left, an empty order takes the place.
    """

    def __init__(self, size: int, datasets: Sequence[BatchDataset], pin_memory: bool) -> None:
        self._size, self._datasets, self._pin_memory = size, list(datasets), pin_memory
        self._running = ExitStack()
        self._answers: Iterator[Any] | None = None
        self._awaited: deque[tuple[_Pass, Request] | None] = deque()
        self._pickled: deque[bytes] = deque()
        self._reader: _Pass

    def holds(self, dataset: BatchDataset) -> bool:
        return any(dataset is held for held in self._datasets)

    def load(self, dataset: BatchDataset, requests: Iterator[Request]) -> Generator[Loaded]:
        if not self.holds(dataset):
            self._add(dataset)
        own = _Pass([*map(id, self._datasets)].index(id(dataset)), requests)
        while own.ready or own.sent or own.has_unsent():
            self._reader = own
            if own.ready and self._awaited and self._awaited[0] is None:
                self._receive()  # After a pause, this sets the workers going again.
            while not own.ready:
                self._receive()
            if isinstance(answer := own.ready.popleft(), Exception):
                raise answer
            yield answer

    def close(self) -> None:
        """End the workers. A pass that is read on starts new ones."""
        self._stopping().close()

    def _add(self, dataset: BatchDataset) -> None:
        """Orders go to the workers in turn, so of `size` in a row each worker gets one."""
        for _ in range(self._size):
            if self._answers is None or (pickled := pickled_for_worker(dataset)) is None:
                self.close()
                break
            self._pickled.append(pickled)
        self._datasets.append(dataset)

    def _next_order(self) -> Order:
        own = self._reader
        if self._pickled or not own.has_unsent():
            self._awaited.append(None)
            return self._pickled.popleft() if self._pickled else None
        own.sent += 1
        self._awaited.append((own, request := own.unsent.popleft()))
        return own.dataset, request

    def _receive(self) -> None:
        """Take the next answer, and leave it with the pass that asked for it."""
        owner = self._reader
        try:
            answers = self._start() if self._answers is None else self._answers
            owner = self._awaited[0][0] if self._awaited[0] else owner
            answer = next(answers)
        except BaseException:
            try:
                with self._stopping():  # If a worker has died, this raises that in its place.
                    raise
            except Exception as error:
                if owner is self._reader or isinstance(error, FovealError):
                    raise
                owner.ready.append(error)  # A run may end before it needs that batch.
                return
        if self._awaited.popleft():
            owner.sent -= 1
            owner.ready.append(answer)

    def _start(self) -> Iterator[Any]:
        with (
            warnings.catch_warnings(),
            holding_signals(),
            starting_workers(self._datasets[0]),
            using_shared_memory(),
        ):
            # Fails first if shared memory is full: a half-built loader prints a traceback.
            multiprocessing.Lock()
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader = DataLoader(
                Fetcher(self._datasets),
                batch_size=None,
                sampler=iter(self._next_order, ...),
                collate_fn=_unchanged,
                num_workers=self._size,
                pin_memory=self._pin_memory,
                worker_init_fn=follow_parent,
                # Without its own, the loader would draw from the generator that dropout uses.
                generator=torch.Generator(),
            )
            supervised = supervise(iter(loader))
        self._answers = self._running.enter_context(supervised)
        return self._answers

    def _stopping(self) -> ExitStack:
        """Give unanswered requests back to their passes. Leaving the result ends the workers."""
        for own, request in filter(None, reversed(self._awaited)):
            own.sent -= 1
            own.unsent.appendleft(request)
        self._awaited.clear()
        self._pickled.clear()
        self._answers = None
        return self._running.pop_all()


def _unchanged(value: Any) -> Any:
    return value
