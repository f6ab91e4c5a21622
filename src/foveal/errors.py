"""foveal's exceptions, each with its exit status, and helpers for their messages."""

import difflib
import os
import signal
from collections.abc import Iterable
from types import UnionType
from typing import Any


class FovealError(Exception):
    """An expected failure: the command prints its message without a traceback."""

    exit_status = 1


class InputError(FovealError, ValueError):
    """Bad data, settings or usage. The message names the cause and the fix."""

    exit_status = 2


class RunError(FovealError, RuntimeError):
    """A run failed. Its last checkpoint is intact."""


class Stopped(SystemExit):
    """A signal ended the run, after a checkpoint was saved."""

    def __init__(self, signal_number: int, run: Any = None) -> None:
        super().__init__(128 + signal_number)
        self.signal_number = signal_number
        self.run = run

    def __reduce__(self) -> tuple[type["Stopped"], tuple[int, Any]]:
        return Stopped, (self.signal_number, self.run)


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the closest known name, or "" if none is close."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def listing(names: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` names, and say how many more there are."""
    texts = [str(name) for name in names]
    more = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


def counted(count: float, one: str, several: str | None = None) -> str:
    """Write a count with its noun, as in "1 step", "1,200 steps" and "3 classes"."""
    if several is None:
        several = one + ("es" if one.endswith(("s", "x", "ch")) else "s")
    return f"{count:,.12g} {one if count == 1 else several}"


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def how_it_ended(exit_code: int) -> str:
    """Describe a child process's exit code, as in "was killed by SIGKILL"."""
    if exit_code >= 0:
        return f"ended with status {exit_code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}"


def wrong_type(name: str, value: object, takes: str) -> InputError:
    """An error that says what an argument takes, and what it was given."""
    return InputError(f"{name} takes {takes}, but was given {described(value)}.")


def require_type(name: str, value: object, kinds: type | UnionType, takes: str) -> None:
    if not isinstance(value, kinds):
        raise wrong_type(name, value, takes)


def as_path(name: str, value: object, takes: str = "a path") -> str:
    if not isinstance(value, str | os.PathLike):
        raise wrong_type(name, value, takes)
    return os.fsdecode(value)


def described(value: object) -> str:
    """Its type, as in "a pandas.Series", and the value too if that is short."""
    kind = type(value)
    if value is None:
        return "None"
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if kind in (bool, int, float, str) and len(repr(value)) < 40:
        return f"the {kind.__name__} {value!r}"
    package = kind.__module__.partition(".")[0]
    name = kind.__name__ if package in ("builtins", "__main__") else f"{package}.{kind.__name__}"
    return f"{'an' if name[0].lower() in 'aeio' else 'a'} {name}"
