"""Catches SIGTERM, SIGINT and the other stop signals, so that the loop can save between steps."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from foveal.data.loading.workers import STOP_SIGNALS


@contextmanager
def catching_signals(receive: Callable[[int], None], force_quit: bool) -> Iterator[None]:
    """Pass stop signals to `receive`. With `force_quit`, a second Ctrl-C interrupts at once.

    Ranks must not use that: they get one SIGINT from the terminal and one from their launcher.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle(number: int, _frame: object) -> None:
        if force_quit and number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)
        receive(number)

    before = {n: signal.signal(n, handle) for n in STOP_SIGNALS if not _is_under_nohup(n)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _is_under_nohup(number: int) -> bool:
    return signal.Signals(number).name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
