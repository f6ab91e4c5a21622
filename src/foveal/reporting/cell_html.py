"""Runs and answers as the HTML of a notebook's cell.

A notebook that is not trusted loses its style sheets and inline SVG, so charts are images.
"""

import base64
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from foveal.reporting.record import Record


class Caption(NamedTuple):
    text: str
    colour: tuple[int, int, int] | None = None
    """That of a square before the text."""
    is_faint: bool = False


class Tile(NamedTuple):
    source: str
    """A data URI, or "" for no picture."""
    side: int
    captions: Sequence[Caption]
    name: str
    width: int = 0
    """The picture's."""


def tiles_html(tiles: Sequence[Tile], note: str = "") -> str:
    from foveal.reporting.page import render  # Every prediction imports this module.

    return render("cell_tiles.html", [], tiles=tiles, note=note)


def run_html(run: "Record") -> str:
    from foveal.reporting.page import render, score_charts
    from foveal.reporting.summary_text import headline

    images = {}
    for chart in filter(None, score_charts(run)):
        svg = render("cell_chart.svg", [], chart=chart).encode()
        images[chart.title] = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return render("cell_run.html", [], run=run, headline=headline(run), images=images)
