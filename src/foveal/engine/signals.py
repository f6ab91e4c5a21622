"""Turns a signal into a wish to stop, which the loop grants between steps."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from foveal.data.workers import STOP_SIGNALS


@contextmanager
def catching_signals(receive: Callable[[int], None], impatient: bool) -> Iterator[None]:
    """If `impatient`, a second Ctrl-C interrupts at once.

    The processes of a group must not be: the terminal and their launcher each send them one.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle(number: int, _frame: object) -> None:
        if impatient and number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)
        receive(number)

    before = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
