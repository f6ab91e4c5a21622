"""Hands runs to a process on each device, and replaces a process that fails."""

import json
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Literal, NamedTuple

from foveal.config.fields import Fields
from foveal.data.loading.workers import STOP_SIGNALS
from foveal.errors import how_it_ended
from foveal.training.sweep.devices import Share

_TICK_SECONDS = 0.5
_SECONDS_TO_EXIT = 10


class Job(NamedTuple):
    name: str
    fields: Fields
    log: Path | None = None


class Event(NamedTuple):
    kind: Literal["started", "warning", "finished", "failed", "stopped"]
    job: Job
    text: str = ""
    """The device, the warning, or the cause of the failure."""
    is_input: bool = False
    """Whether that cause lies in the settings or the data."""


class Pool:
    """Only the main thread acts. Each process has a thread that queues what it says."""

    def __init__(self, shares: Sequence[Share]) -> None:
        self.stop_signal: int | None = None
        self._messages = SimpleQueue[tuple[_Worker, dict[str, Any] | None]]()
        self._free = deque(shares)
        self._workers: list[_Worker] = []

    def stop(self, signal_number: int) -> None:
        """Start no more runs, and have the others save and stop. Safe in a signal handler."""
        self.stop_signal = self.stop_signal or signal_number

    def run(self, jobs: Sequence[Job]) -> Iterator[Event | None]:
        """Yields None now and then while nothing happens."""
        waiting = deque(jobs)
        while True:
            while waiting and not self.stop_signal and (worker := self._idle_worker()):
                worker.begin(job := waiting.popleft())
                yield Event("started", job, worker.share.title)
            busy = [worker for worker in self._workers if worker.job]
            if not busy and (self.stop_signal or not waiting):
                return
            for worker in busy if self.stop_signal else ():
                worker.stop()
            try:
                worker, message = self._messages.get(timeout=_TICK_SECONDS)
            except Empty:
                yield None
            else:
                yield self._event(worker, message)

    def close(self) -> None:
        for worker in self._workers:
            worker.dismiss()
        for worker in self._workers:
            worker.wait()

    def _idle_worker(self) -> "_Worker | None":
        idle = next((w for w in self._workers if not (w.job or w.is_dismissed)), None)
        if idle is None and self._free:
            self._workers.append(idle := _Worker(self._free.popleft(), self._messages))
        return idle

    def _event(self, worker: "_Worker", message: dict[str, Any] | None) -> Event | None:
        job = worker.job
        if message is None:
            code = worker.wait()
            self._workers.remove(worker)
            self._free.append(worker.share)
            if job is None:
                return None
            if -code in STOP_SIGNALS or worker.is_stopping:
                return Event("stopped", job)
            hint = " Was the machine out of memory?" * (code == -9)
            return Event("failed", job, f"Its process {how_it_ended(code)}.{hint}")
        if job is None:
            return None
        if "warning" in message:
            return Event("warning", job, message["warning"])
        worker.job = None
        if message["status"] != "finished" and not message.get("is_input"):
            worker.dismiss()  # After an error on a GPU, every later call in the process fails.
        return Event(
            message["status"], job, message.get("error", ""), bool(message.get("is_input"))
        )


class _Worker:
    def __init__(self, share: Share, messages: SimpleQueue[Any]) -> None:
        self.share = share
        self.job: Job | None = None
        self.is_stopping = self.is_dismissed = False
        # It must find the modules that this process would, and no others.
        paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker", *map(str, share.cpus)],
            env=os.environ | paths | share.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        threading.Thread(target=self._listen, args=(messages,), daemon=True).start()

    def begin(self, job: Job) -> None:
        self.job = job
        if job.log:
            with suppress(OSError):  # The run then fails to open its log, and says why.
                job.log.parent.mkdir(exist_ok=True)
        self._send({"fields": job.fields, "log": os.fspath(job.log or os.devnull)})

    def stop(self) -> None:
        if not self.is_stopping:
            self.is_stopping = True
            self._send({"stop": True})

    def dismiss(self) -> None:
        """An idle process leaves in good order, so that trackers close. A busy one ends at once."""
        if not (self.job or self.is_dismissed):
            self._send({})
        elif self.job:
            self._hang_up()
        self.is_dismissed = True

    def wait(self) -> int:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_EXIT)
        self._process.kill()
        self._hang_up()
        return self._process.wait()

    def _hang_up(self) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()

    def _send(self, order: dict[str, Any]) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # It has died, which its thread is about to report.
            self._process.stdin.write(json.dumps(order, default=str).encode() + b"\n")
            self._process.stdin.flush()

    def _listen(self, messages: SimpleQueue[Any]) -> None:
        assert self._process.stdout
        with self._process.stdout as answers:
            for line in answers:
                with suppress(ValueError):  # A site's start-up script may print.
                    messages.put((self, dict(json.loads(line))))
        messages.put((self, None))
