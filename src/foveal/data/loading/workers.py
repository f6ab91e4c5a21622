"""Supervises a DataLoader's workers: shields them from signals, detects deaths, and ends them.

torch has no public way to do this, so all use of its iterator's private parts is here. If a
release of torch changes them, the loader runs as torch made it.
"""

import logging
import os
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from multiprocessing import get_start_method, parent_process, resource_tracker
from multiprocessing.connection import wait
from operator import attrgetter
from typing import Any, cast

from foveal.errors import RunError, how_it_ended

log = logging.getLogger(__name__)

STOP_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP")
    if hasattr(signal, name)
]

_PRIVATE_PARTS = (
    "_shutdown",
    "_shutdown_workers",
    "_worker_pids_set",
    "_worker_result_queue._writer",
    "_workers",
    "_workers_done_event._flag",
)

# Longer than the five seconds in which a loader that is not blocked notices a death by itself.
_SECONDS_UNTIL_BLOCKED = 10.0
_SECONDS_TO_DIE = 2.0


def follow_parent(_worker: int) -> None:
    """Ignores stop signals, which reach every process while the last step still needs its data."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A forked orphan would hold its rank's sockets open, for ever if it is in mid-message."""
    if parent := parent_process():
        parent.join()
        os._exit(1)


@contextmanager
def holding_signals() -> Iterator[None]:
    """Blocks stop signals. Workers started meanwhile inherit the mask, and so survive start-up."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        if get_start_method() != "fork":
            resource_tracker.ensure_running()  # It needs the shield too, and its start lifts it.
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def supervise(batches: Iterator[Any]) -> AbstractContextManager[Iterator[Any]]:
    """Wraps a DataLoader's iterator in a context manager that ends its workers on exit."""
    try:
        return _Supervisor(batches)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        log.debug(f"Using the stock DataLoader, because its private parts have changed: {error}")
        return _StockLoader(batches)


class _StockLoader(AbstractContextManager[Iterator[Any]]):
    """Ends the workers in the only public way: by dropping every reference to the iterator."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __enter__(self) -> Iterator[Any]:
        return iter(lambda: next(self._batches), None)

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        while error is not None:  # The frames of a traceback hold some.
            traceback.clear_frames(error.__traceback__)
            error = error.__context__
        del self._batches


class _Supervisor(AbstractContextManager[Iterator[Any]]):
    """Ends the workers on exit. A worker's death is raised in place of any error it caused."""

    def __init__(self, batches: Any) -> None:
        from torch.utils.data._utils.signal_handling import _remove_worker_pids

        attrgetter(*_PRIVATE_PARTS)(batches)  # Raises before anything has been changed.
        # torch's SIGCHLD handler raises in whichever line is running, and can leave a lock held.
        _remove_worker_pids(id(batches))
        batches._worker_pids_set = False
        batches._workers_done_event = _WithoutLock(batches._workers_done_event)
        self._batches = batches
        self._workers = batches._workers
        self._exit_code: int | None = None
        self._left = threading.Event()

    def __enter__(self) -> Iterator[Any]:
        threading.Thread(target=self._watch, name="loader supervisor", daemon=True).start()
        return cast(Iterator[Any], self._batches)

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, ConnectionError | EOFError | FileNotFoundError):
            self._wait_for_death()
        self._look_for_death()
        try:
            # It waits for each, so one that has hung up but not yet died is seen dead.
            self._batches._shutdown_workers()
        finally:
            self._left.set()
            self._look_for_death()
            # The loader ends a stuck worker with SIGTERM, which ours ignore.
            self._kill()
        if self._exit_code is not None and isinstance(error, Exception):
            raise RunError(
                f"A loader worker died: it {how_it_ended(self._exit_code)}. If memory or shared "
                "memory ran out, run the command again with fewer --workers."
            ) from error

    def _watch(self) -> None:
        """Unblocks a loader that hangs on a dead worker's half-written message."""
        wait([worker.sentinel for worker in self._workers])
        while not self._left.wait(_SECONDS_UNTIL_BLOCKED):
            self._look_for_death()
            if self._exit_code is not None:
                self._kill()
                self._batches._worker_result_queue._writer.close()  # The reader now gets EOF.
                return

    def _wait_for_death(self) -> None:
        """A worker hangs up before it has ended, and after the shutdown a status of 0 is usual."""
        ending = wait([worker.sentinel for worker in self._workers], _SECONDS_TO_DIE)
        for worker in self._workers:
            if worker.sentinel in ending:
                worker.join(_SECONDS_TO_DIE)

    def _look_for_death(self) -> None:
        codes = [worker.exitcode for worker in self._workers]
        # In its shutdown the loader asks workers to leave, and sends SIGTERM to the slow ones.
        expected = (None, 0, -signal.SIGTERM) if self._batches._shutdown else (None,)
        if self._exit_code is None:
            self._exit_code = next((code for code in codes if code not in expected), None)

    def _kill(self) -> None:
        for worker in self._workers:
            worker.kill()


class _WithoutLock(threading.Event):
    """Sets the workers' event without its lock, which a worker may have held when it died."""

    def __init__(self, shared: Any) -> None:
        super().__init__()
        self._shared = shared

    def set(self) -> None:
        super().set()
        self._shared._flag.release()
