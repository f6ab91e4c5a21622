"""Standard error: where progress and notices go."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from rich.console import Console
from rich.text import Text

from foveal.reporting.cell import Line, current_cell, one_output
from foveal.reporting.text import printable

_STYLES = {logging.WARNING: "yellow", logging.ERROR: "red"}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit, but a run outlives the terminal that it was started from."""
        self.quiet = True


console = _Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

if console.is_jupyter:  # The hub's client imports tqdm, which asks for ipywidgets.
    warnings.filterwarnings("ignore", "IProgress not found")


def say(text: str, style: str = "", is_passing: bool = False) -> None:
    if cell := current_cell():
        cell.add(Line(printable(text), style, is_passing=is_passing))
        return
    with suppress(OSError):
        console.print(Text(printable(text), style))


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        style = getattr(record, "style", _STYLES.get(record.levelno, ""))
        say(record.getMessage(), style, getattr(record, "is_passing", False))


@contextmanager
def showing_notices(is_main: bool) -> Iterator[None]:
    """Show what foveal logs. Processes other than the main one would only repeat it."""
    logger = logging.getLogger("foveal")
    before = logger.level, logger.propagate, logger.handlers
    logger.handlers = [_Notices(), *(h for h in logger.handlers if not isinstance(h, _Notices))]
    logger.propagate = False
    logger.setLevel((logger.level or logging.INFO) if is_main else logging.ERROR)
    try:
        with one_output() if console.is_jupyter else nullcontext():
            yield
    finally:
        logger.setLevel(before[0])
        logger.propagate, logger.handlers = before[1:]
