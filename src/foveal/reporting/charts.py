"""Line charts as coordinates for the page's SVG. A plotting library would cost each evaluation
a second, and draw users' names as shapes that cannot be searched or read aloud."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from foveal.reporting.report_data import Scatter

Points = Sequence[tuple[float, float]]

_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 388, 10, 190
_LEAST_SPAN = 0.05


class Line(NamedTuple):
    name: str
    colour: int
    points: list[tuple[float, float]]


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def draw_chart(title: str, series: Mapping[str, Points], ceiling: float = math.inf) -> Chart | None:
    """Lays out a chart. A series keeps its colour by its place, even after one with no points.

    The axis goes above `ceiling`, such as 100 for a percentage, only if the values do.
    """
    every = [point for points in series.values() for point in points]
    if not every:
        return None
    last = max(x for x, _ in every) or 1
    ys = _ticks(*_widened(min(y for _, y in every), max(y for _, y in every), ceiling))

    def place(x: float, y: float) -> tuple[float, float]:
        height = (y - ys[0]) / (ys[-1] - ys[0])
        return round(_LEFT + (_RIGHT - _LEFT) * x / last, 1), round(
            _BOTTOM - (_BOTTOM - _TOP) * height, 1
        )

    return Chart(
        title,
        [
            Line(name, colour, [place(*point) for point in points])
            for colour, (name, points) in enumerate(series.items())
            if points
        ],
        [(place(x, ys[0])[0], f"{x:.4g}") for x in _ticks(0, last) if x <= last],
        [(place(0, y)[1], f"{y:.4g}") for y in ys],
    )


def draw_scatter(plot: Scatter) -> Chart:
    """Lay out points on equal axes. The chart's first line is the diagonal."""
    values = [value for point in plot.points for value in point] or [0]
    ticks = _ticks(*_widened(min(values), max(values), math.inf))

    def place(*point: float) -> tuple[float, float]:
        x, y = ((value - ticks[0]) / (ticks[-1] - ticks[0]) for value in point)
        return round(_LEFT + (_RIGHT - _LEFT) * x, 1), round(_BOTTOM - (_BOTTOM - _TOP) * y, 1)

    diagonal = Line("", 0, [place(end, end) for end in (ticks[0], ticks[-1])])
    return Chart(
        plot.title,
        [diagonal, Line("", 0, [place(*point) for point in plot.points])],
        *([(place(tick, tick)[axis], f"{tick:.4g}") for tick in ticks] for axis in (0, 1)),
    )


def _widened(low: float, high: float, ceiling: float) -> tuple[float, float]:
    """Puts room round a range that is narrow for its size, so that a flat curve looks flat."""
    size = ceiling if math.isfinite(ceiling) else max(abs(low), abs(high)) or 1
    margin = max(0, _LEAST_SPAN * size - (high - low)) / 2
    return max(low - margin, 0 if low >= 0 else -math.inf), min(high + margin, max(high, ceiling))


def _ticks(low: float, high: float) -> list[float]:
    """About five round numbers that take in both ends."""
    least = max(high - low, 1e-30) / 5
    power = 10 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    first = math.floor(low / step)
    return [number * step for number in range(first, max(math.ceil(high / step), first + 1) + 1)]
