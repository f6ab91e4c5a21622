"""Starts a job's processes on this machine, and ends with what ended them."""

import logging
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import torch

from foveal.data.loader import STOP_SIGNALS
from foveal.engine.joining import PeerLost, Place
from foveal.engine.memory import RestartSmaller
from foveal.engine.signals import catching_signals
from foveal.errors import FovealError, RunError, Stopped

log = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_TO_FOLLOW_A_FAILURE = 15


def launch(work: Callable[[Place], T], count: int) -> T:
    """Run `work` on `count` processes and return the main one's result."""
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


def _run_processes(work: Callable[[Place], Any], count: int, scratch: Path) -> list[Any]:
    threads = max(1, torch.get_num_threads() // count)
    context = torch.multiprocessing.start_processes(
        _process, (work, count, threads, scratch), nprocs=count, join=False
    )
    processes = context.processes

    def forward(number: int) -> None:
        for process in processes:
            if process.is_alive():
                os.kill(process.pid, number)

    try:
        with catching_signals(forward, impatient=True):
            _wait_for(processes)
        stragglers = [process for process in processes if process.is_alive()]
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [
        PeerLost("A process did not end.")
        if process in stragglers
        else _outcome(process, rank, scratch)
        for rank, process in enumerate(processes)
    ]


def _wait_for(processes: list[Any]) -> None:
    """Until all have ended, or one has failed and the rest have had time to notice."""
    deadline = float("inf")
    while (
        alive := [p.sentinel for p in processes if p.is_alive()]
    ) and time.monotonic() < deadline:
        wait(alive, timeout=0.2)
        if any(process.exitcode for process in processes):
            deadline = min(deadline, time.monotonic() + _SECONDS_TO_FOLLOW_A_FAILURE)


def _outcome(process: Any, rank: int, scratch: Path) -> Any:
    with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError):
        return pickle.loads((scratch / f"outcome-{rank}").read_bytes())
    if -process.exitcode in STOP_SIGNALS:
        return Stopped(-process.exitcode)
    if process.exitcode < 0:
        name = signal.Signals(-process.exitcode).name
        return RunError(f"Process {rank} was killed by {name}. Was the machine out of memory?")
    return RunError(f"Process {rank} ended with status {process.exitcode}.")


def _process(
    rank: int, work: Callable[[Place], Any], count: int, threads: int, scratch: Path
) -> None:
    torch.set_num_threads(threads)
    if sys.platform != "win32":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    try:
        outcome = work(Place(rank, count, rank, count, (scratch / "rendezvous").as_uri()))
    except (FovealError, Stopped) as error:
        outcome = error
    except KeyboardInterrupt:
        outcome = Stopped(signal.SIGINT)
    except Exception:
        outcome = RunError(f"Process {rank} failed.\n{traceback.format_exc()}")
    with suppress(OSError):
        (scratch / f"outcome-{rank}").write_bytes(pickle.dumps(outcome))
    sys.exit(isinstance(outcome, FovealError))
