"""The progress bar, in a terminal or in a notebook."""

import logging
import math
import time
from collections import deque

import rich.progress
from rich.table import Table
from rich.text import Text

from foveal.reporting.console import console
from foveal.reporting.text import printable

log = logging.getLogger(__name__)

_REDRAWS_PER_SECOND = 4
_EVALUATIONS_SHOWN = 10


class Bar:
    """Draws a bar below the lines that a terminal prints."""

    def __init__(self, step: int, steps: int) -> None:
        self._progress = rich.progress.Progress(
            rich.progress.BarColumn(24),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=_REDRAWS_PER_SECOND,
        )
        self._task = self._progress.add_task("", total=steps, completed=step)

    def start(self) -> None:
        self._progress.start()

    def advance(self, step: int) -> None:
        self._progress.update(self._task, completed=step)

    def describe(self, text: str) -> None:
        self._progress.update(self._task, description=printable(text))

    def show_scores(self, text: str) -> None:
        log.info(text, extra={"style": "bold"})

    def stop(self) -> None:
        self._progress.stop()


class NotebookBar(Bar):
    """Redraws one output of the cell, which holds the latest evaluations and the bar.

    rich's own live display needs ipywidgets, and each printed line would be an output of its own.
    """

    def start(self) -> None:
        from IPython.display import display  # type: ignore[import-not-found, unused-ignore]

        self._scores = deque[str](maxlen=_EVALUATIONS_SHOWN)
        self._output = display(self._view(), display_id=True)
        self._drawn_at = -math.inf

    def advance(self, step: int) -> None:
        super().advance(step)
        if time.monotonic() - self._drawn_at >= 1 / _REDRAWS_PER_SECOND:
            self._redraw()

    def show_scores(self, text: str) -> None:
        self._scores.append(printable(text))
        self._redraw()

    def stop(self) -> None:
        self._redraw()

    def _redraw(self) -> None:
        self._output.update(self._view())
        self._drawn_at = time.monotonic()

    def _view(self) -> Table:
        view = Table.grid()
        for text in self._scores:
            view.add_row(Text(text, "bold"))
        view.add_row(self._progress.get_renderable())
        return view
