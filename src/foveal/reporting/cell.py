"""The one output of a notebook's cell that holds a call's lines and its bar.

rich's own live display needs ipywidgets, and makes an output of each printed line.
"""

import html
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import copy_context
from importlib import import_module
from multiprocessing import Pipe
from typing import Any, NamedTuple, Protocol

_MOST_LINES, _MOST_SCORES = 80, 10
# Jupyter's server drops the output of a kernel that sends too much. A plan comes in one burst.
_DRAWS_PER_SECOND = 30
_BAR_WIDTH = 24
# Colours that can be read on light and on dark themes.
_CSS = {
    "all": "margin: 0; white-space: pre-wrap; line-height: 1.3",
    "bold": "font-weight: bold",
    "green": "color: #1a9e77",
    "yellow": "color: #c7790a",
    "red": "color: #e05028",
    "done": "color: #2b7bd9",
    "left": "color: #9aa5b5",
}


class Line(NamedTuple):
    text: str
    style: str = ""
    is_score: bool = False
    """Only the latest few of these stay."""
    is_passing: bool = False
    """A count so far, which goes when anything else is shown."""


class BarState(NamedTuple):
    done: int
    total: int
    text: str


class Cell(Protocol):
    def add(self, line: Line) -> None: ...

    def show_bar(self, bar: BarState | None) -> None: ...


class _Output:
    """Is redrawn in place, and stays small however long the call takes."""

    def __init__(self) -> None:
        self._lines: list[Line] = []
        self._left_out = 0
        self._bar: BarState | None = None
        self._handle: Any = None
        self._drawn_at = deque[float](maxlen=_DRAWS_PER_SECOND)
        self._lock = threading.RLock()

    def add(self, line: Line) -> None:
        with self._lock:
            self._drop_passing()
            self._lines.append(line)
            scores = [at for at, each in enumerate(self._lines) if each.is_score]
            if len(scores) > _MOST_SCORES:
                del self._lines[scores[0]]
            if len(self._lines) > _MOST_LINES:
                del self._lines[_MOST_LINES // 2]
                self._left_out += 1
            self._draw_unless_flooding()

    def show_bar(self, bar: BarState | None) -> None:
        with self._lock:
            self._drop_passing()
            self._bar = bar
            self._draw()

    def close(self) -> None:
        with self._lock:
            if self._handle is not None:
                self.show_bar(None)

    def _drop_passing(self) -> None:
        if self._lines and self._lines[-1].is_passing:
            self._lines.pop()

    def _draw_unless_flooding(self) -> None:
        now = time.monotonic()
        if len(self._drawn_at) < _DRAWS_PER_SECOND or now - self._drawn_at[0] > 1:
            self._drawn_at.append(now)
            self._draw()

    def _draw(self) -> None:
        rows = [[line] for line in self._lines]
        if self._left_out:
            rows.insert(_MOST_LINES // 2, [Line(f"({self._left_out:,} lines left out)", "left")])
        if self._bar:
            rows.append(_bar_row(self._bar))
        marked_up = "\n".join("".join(map(_span, row)) for row in rows)
        data = {
            "text/plain": "\n".join("".join(part.text for part in row) for row in rows),
            "text/html": f'<pre style="{_CSS["all"]}">{marked_up}</pre>',
        }
        if self._handle is None:
            self._handle = import_module("IPython.display").display(data, raw=True, display_id=True)
        else:
            self._handle.update(data, raw=True)


def _bar_row(bar: BarState) -> list[Line]:
    filled = _BAR_WIDTH * min(bar.done, bar.total) // max(1, bar.total)
    count = f"{bar.done:{len(str(bar.total))}}/{bar.total}"
    return [
        Line("━" * filled, "done"),
        Line("─" * (_BAR_WIDTH - filled), "left"),
        Line(f" {count} {bar.text}"),
    ]


def _span(line: Line) -> str:
    css = "; ".join(_CSS[word] for word in line.style.split() if word in _CSS)
    return f'<span style="{css}">{html.escape(line.text)}</span>' if css else html.escape(line.text)


class Relay:
    """Lets another process write to this one's output."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def add(self, line: Line) -> None:
        self._send(line)

    def show_bar(self, bar: BarState | None) -> None:
        self._send(bar)

    def _send(self, message: Line | BarState | None) -> None:
        with suppress(OSError):  # A run outlives its kernel.
            self._connection.send(message)


# By process, because a forked worker's copy would overwrite what its parent has drawn since.
_cells: dict[int, Cell] = {}


def current_cell() -> Cell | None:
    return _cells.get(os.getpid())


@contextmanager
def writing_to(cell: Cell) -> Iterator[None]:
    _cells[os.getpid()] = cell
    try:
        yield
    finally:
        _cells.pop(os.getpid(), None)


@contextmanager
def one_output() -> Iterator[None]:
    """Gather what is said meanwhile. A block within another joins the outer one's output."""
    if current_cell():
        yield
        return
    with closing(_Output()) as output, writing_to(output):
        yield


@contextmanager
def relaying_to(cell: Cell) -> Iterator[Relay]:
    """Give a relay for processes that start and end within the block."""
    reader, writer = Pipe(duplex=False)

    def pass_on() -> None:
        with reader, suppress(EOFError, OSError):
            while True:
                if isinstance(message := reader.recv(), Line):
                    cell.add(message)
                else:
                    cell.show_bar(message)

    # ipykernel keeps in the context which cell is running.
    thread = threading.Thread(target=copy_context().run, args=[pass_on], daemon=True)
    thread.start()
    try:
        yield Relay(writer)
    finally:
        writer.close()
        thread.join()
