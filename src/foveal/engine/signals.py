"""Catches SIGTERM, SIGINT and the other stop signals, so that the loop can save between steps."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from foveal.data.loading.workers import STOP_SIGNALS


@dataclass
class _HeldInterrupt:
    """SIGINT's handler within `holding_interrupt`."""

    announce: Callable[[], None]
    force_quit: bool
    is_pending: bool = False

    def __call__(self, _number: int, _frame: object) -> None:
        if self.is_pending and self.force_quit:
            raise KeyboardInterrupt
        self.note()

    def note(self) -> None:
        was_pending, self.is_pending = self.is_pending, True
        if not was_pending:
            self.announce()


@contextmanager
def holding_interrupt(announce: Callable[[], None], force_quit: bool = True) -> Iterator[None]:
    """Keep a SIGINT for the next `catching_signals`, and raise no KeyboardInterrupt for it."""
    if threading.current_thread() is not threading.main_thread() or is_holding_interrupt():
        yield
        return
    before = signal.signal(signal.SIGINT, _HeldInterrupt(announce, force_quit))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before or signal.SIG_DFL)


def is_holding_interrupt() -> bool:
    return isinstance(signal.getsignal(signal.SIGINT), _HeldInterrupt)


def is_interrupt_pending() -> bool:
    return isinstance(held := signal.getsignal(signal.SIGINT), _HeldInterrupt) and held.is_pending


@contextmanager
def catching_signals(receive: Callable[[int], None], force_quit: bool) -> Iterator[None]:
    """Pass stop signals to `receive`. With `force_quit`, a second Ctrl-C interrupts at once.

    Ranks must not use that: they get one SIGINT from the terminal and one from their launcher.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    outer = signal.getsignal(signal.SIGINT)
    held = outer if isinstance(outer, _HeldInterrupt) else None

    def handle(number: int, _frame: object) -> None:
        if force_quit and number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)
        receive(number)
        if held and number == signal.SIGINT:
            held.note()

    before = {n: signal.signal(n, handle) for n in STOP_SIGNALS if not _is_under_nohup(n)}
    try:
        if held and held.is_pending:
            handle(signal.SIGINT, None)
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _is_under_nohup(number: int) -> bool:
    return signal.Signals(number).name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
