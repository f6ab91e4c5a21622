"""The progress bar, in a terminal or in a notebook."""

import logging
import math
import time
from typing import Protocol

import rich.progress

from foveal.reporting.cell import BarState, Cell, Line, current_cell
from foveal.reporting.console import console
from foveal.reporting.text import printable

log = logging.getLogger(__name__)

SECONDS_BETWEEN_REDRAWS = 0.25


class Bar(Protocol):
    def update(self, done: int, text: str) -> None: ...

    def show_scores(self, text: str) -> None: ...

    def stop(self) -> None: ...


def start_bar(done: int, total: int, text: str) -> Bar | None:
    """None where only lines can be shown, as in a file, or where progress is not wanted."""
    if not log.isEnabledFor(logging.INFO):
        return None
    if cell := current_cell():
        return _NotebookBar(cell, done, total, text)
    return _TerminalBar(done, total, text) if console.is_terminal else None


class _TerminalBar:
    """Stays below the lines that are printed."""

    def __init__(self, done: int, total: int, text: str) -> None:
        self._progress = rich.progress.Progress(
            rich.progress.BarColumn(24),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=1 / SECONDS_BETWEEN_REDRAWS,
        )
        self._task = self._progress.add_task(printable(text), total=total, completed=done)
        self._progress.start()

    def update(self, done: int, text: str) -> None:
        self._progress.update(self._task, completed=done, description=printable(text))

    def show_scores(self, text: str) -> None:
        log.info(text, extra={"style": "bold"})

    def stop(self) -> None:
        self._progress.stop()


class _NotebookBar:
    def __init__(self, cell: Cell, done: int, total: int, text: str) -> None:
        self._cell, self._total = cell, total
        self._drawn_at = -math.inf
        self.update(done, text)

    def update(self, done: int, text: str) -> None:
        now = time.monotonic()
        if now - self._drawn_at >= SECONDS_BETWEEN_REDRAWS or done == self._total:
            self._drawn_at = now
            self._cell.show_bar(BarState(done, self._total, printable(text)))

    def show_scores(self, text: str) -> None:
        self._cell.add(Line(printable(text), "bold", is_score=True))

    def stop(self) -> None:
        self._cell.show_bar(None)
