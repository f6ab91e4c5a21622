"""The process that trains one device's runs in turn, so that they share its imports.

It reads orders from its standard input and answers on its standard output, a line of JSON each.
What a run prints goes to that run's log.
"""

import faulthandler
import gc
import io
import json
import logging
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, BinaryIO

from foveal.errors import FovealError, InputError, Stopped, first_line

Message = dict[str, Any]


def main(*cpus: str) -> None:
    if cpus and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, map(int, cpus))  # Before any thread starts, so that all inherit it.
    # Ctrl-C reaches this process too, and outside a run there is nothing to save.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    orders, answers = os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "wb", 0)
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(2, 1)
    # They are about to be files, to which Windows' console streams cannot write.
    sys.stdout, sys.stderr = map(_log_stream, (1, 2))
    if hasattr(os, "register_at_fork"):  # A loader worker with the pipe would hide a crash.
        os.register_at_fork(after_in_child=lambda: os.dup2(nowhere, answers.fileno()))
    faulthandler.enable()

    def answer(message: Message) -> None:
        with suppress(OSError):
            answers.write(json.dumps(message).encode() + b"\n")

    logging.getLogger("foveal").addHandler(_Warnings(answer))
    jobs = SimpleQueue[Message]()
    threading.Thread(target=_listen, args=(orders, jobs), daemon=True).start()
    while job := jobs.get():
        answer(_attempt(job["fields"], job["log"]))


def _log_stream(descriptor: int) -> io.TextIOWrapper:
    raw = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(raw, "utf-8", "backslashreplace", line_buffering=True)


def _listen(orders: BinaryIO, jobs: SimpleQueue[Message]) -> None:
    for line in orders:
        if (order := json.loads(line)).get("stop"):
            signal.raise_signal(signal.SIGTERM)  # Windows cannot deliver one from outside.
        else:
            jobs.put(order)
    # The sweep has been killed. A last checkpoint would keep the run locked against its restart.
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(1)


def _attempt(fields: Message, log: str) -> Message:
    try:
        with Path(log).open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        _train(fields)
    except Stopped as stop:
        return {"status": "stopped", "signal": stop.signal_number}
    except FovealError as error:
        from foveal.reporting.console import say

        say(f"error: {error}")
        return {"status": "failed", "error": str(error), "is_input": isinstance(error, InputError)}
    except Exception as error:
        traceback.print_exc()
        return {"status": "failed", "error": f"{type(error).__name__}: {first_line(error)}"}
    finally:
        with suppress(OSError):
            sys.stdout.flush()
    return {"status": "finished"}


def _train(fields: Message) -> None:
    import torch

    from foveal.training.train import train

    if not gc.get_freeze_count():
        gc.freeze()  # The imports' objects, which each collection below would walk again.
    train(**fields)
    if fields.get("compile"):
        torch.compiler.reset()  # Or later runs would reach the limit on recompilations.
    gc.collect()
    torch.cuda.empty_cache()


class _Warnings(logging.Handler):
    def __init__(self, answer: Callable[[Message], None]) -> None:
        super().__init__(logging.WARNING)
        self._answer = answer

    def emit(self, record: logging.LogRecord) -> None:
        self._answer({"warning": record.getMessage()})


if __name__ == "__main__":
    main(*sys.argv[1:])
