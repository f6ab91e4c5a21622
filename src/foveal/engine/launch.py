"""Spawns the ranks of `--devices` on this machine, and re-raises the error that ended them."""

import logging
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing import Pipe, get_start_method, resource_tracker, set_start_method
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import torch

from foveal.data.loading.spawning import starting_ranks
from foveal.data.loading.workers import STOP_SIGNALS, holding_signals
from foveal.engine.dist_init import PeerLost, RankInfo
from foveal.engine.memory import RestartSmaller
from foveal.engine.signals import catching_signals, holding_interrupt, is_holding_interrupt
from foveal.errors import FovealError, RunError, Stopped, how_it_ended

log = logging.getLogger(__name__)

T = TypeVar("T")

# After one rank fails, the others get this long to notice and clean up before they are killed.
_GRACE_SECONDS = 15


def launch(work: Callable[[RankInfo], T], count: int) -> T:
    """Run `work` on `count` ranks and return rank 0's result. Restart after `RestartSmaller`."""
    while True:
        with tempfile.TemporaryDirectory(prefix="foveal-") as scratch:
            outcomes = _run_processes(work, count, Path(scratch))
        errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
        if not errors:
            return outcomes[0]  # type: ignore[no-any-return]
        cause = min(errors, key=lambda error: isinstance(error, PeerLost))
        if not isinstance(cause, RestartSmaller):
            raise cause
        log.warning(cause)


def _run_processes(work: Callable[[RankInfo], Any], count: int, scratch: Path) -> list[Any]:
    threads = max(1, torch.get_num_threads() // count)
    # Pipes, because the cause of a failure may be that no file can be written.
    readers, writers = zip(*(Pipe(duplex=False) for _ in range(count)), strict=True)
    # Ranks hold an interrupt if this process does. Until they can, they have signals blocked.
    if holds := is_holding_interrupt() and sys.platform != "win32":
        resource_tracker.ensure_running()  # Its start would lift the block.
    arguments = (work, writers, threads, scratch, get_start_method(), holds)
    with starting_ranks(work), holding_signals() if holds else nullcontext():
        processes = torch.multiprocessing.start_processes(
            _run_rank, arguments, nprocs=count, join=False
        ).processes

    def forward(number: int) -> None:
        # On Windows os.kill ends a process at once, and the console signals them all anyway.
        if sys.platform == "win32":
            return
        for process in processes:
            if process.is_alive():
                os.kill(process.pid, number)

    try:
        with catching_signals(forward, force_quit=True):
            sent = _wait_for(processes, readers)
        return [
            sent[rank] if rank in sent else _exit_error(rank, processes[rank])
            for rank in range(count)
        ]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _wait_for(processes: list[Any], readers: Sequence[Any]) -> dict[int, Any]:
    """Collect outcomes until all ranks exit, or until the grace period after a failure ends."""
    sent: dict[int, Any] = {}
    deadline = float("inf")
    while True:
        alive = [process.sentinel for process in processes if process.is_alive()]
        sent |= {rank: reader.recv() for rank, reader in enumerate(readers) if reader.poll()}
        if not alive or time.monotonic() > deadline:
            return sent
        has_failed = any(isinstance(outcome, FovealError) for outcome in sent.values())
        if has_failed or any(process.exitcode for process in processes):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        wait([*alive, *readers], timeout=0.2)


def _exit_error(rank: int, process: Any) -> BaseException:
    if process.exitcode is None:
        return PeerLost(f"Lost contact with process {rank}, which has stopped responding.")
    if -process.exitcode in STOP_SIGNALS:
        return Stopped(-process.exitcode)
    hint = " Was the machine out of memory?" if process.exitcode < 0 else ""
    return RunError(f"Process {rank} {how_it_ended(process.exitcode)}.{hint}")


def _run_rank(
    rank: int,
    work: Callable[[RankInfo], Any],
    writers: Sequence[Any],
    threads: int,
    scratch: Path,
    start_method: str,
    holds_interrupt: bool,
) -> None:
    count = len(writers)
    torch.set_num_threads(threads)
    # A spawned process would spawn its loader workers too, and each would import torch again.
    set_start_method(start_method, force=True)
    if sys.platform != "win32":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    try:
        with _holding_from_now() if holds_interrupt else nullcontext():
            outcome = work(RankInfo(rank, count, rank, count, (scratch / "rendezvous").as_uri()))
    except (FovealError, Stopped) as error:
        outcome = error
    except KeyboardInterrupt:
        outcome = Stopped(signal.SIGINT)
    except Exception:
        outcome = RunError(f"Process {rank} failed.\n{traceback.format_exc()}")
    with suppress(BrokenPipeError):
        writers[rank].send(outcome)


@contextmanager
def _holding_from_now() -> Iterator[None]:
    signal.signal(signal.SIGINT, lambda *_: None)  # For afterwards, when the outcome is sent.
    with holding_interrupt(lambda: None, force_quit=False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        yield
