"""The ways a command can end other than well, each with its exit status."""

import difflib
import signal
from collections.abc import Iterable
from typing import Any


class FovealError(Exception):
    """A failure whose message says all there is to say, so no traceback is shown."""

    exit_status = 1


class InputError(FovealError, ValueError):
    """Bad data, settings or usage. The message names the cause and the cure."""

    exit_status = 2


class RunError(FovealError, RuntimeError):
    """A run could not go on. Its last checkpoint is whole."""


class Stopped(SystemExit):
    """A signal ended the run, after a checkpoint was saved."""

    def __init__(self, signal_number: int, run: Any = None) -> None:
        super().__init__(128 + signal_number)
        self.signal_number = signal_number
        self.run = run

    def __reduce__(self) -> tuple[type["Stopped"], tuple[int, Any]]:
        return Stopped, (self.signal_number, self.run)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def listing(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    texts = [str(name) for name in names]
    more = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def how_it_ended(exit_code: int) -> str:
    """A child process's exit code, as the rest of a sentence about it."""
    if exit_code >= 0:
        return f"ended with status {exit_code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}"
