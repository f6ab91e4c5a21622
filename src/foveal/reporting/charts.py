"""Line charts as coordinates for the page's SVG. A plotting library would cost each evaluation
a second, and draw users' names as shapes that cannot be searched or read aloud."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Points = Sequence[tuple[float, float]]

_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 388, 10, 190
_MOST_POINTS = 300


class Line(NamedTuple):
    name: str
    colour: int
    points: list[tuple[float, float]]


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def draw_chart(title: str, series: Mapping[str, Points]) -> Chart | None:
    """A series keeps its colour by its place, whether or not those before it have points."""
    thinned = {name: _thinned(points) for name, points in series.items()}
    every = [point for points in thinned.values() for point in points]
    if not every:
        return None
    last = max(x for x, _ in every) or 1
    ys = _ticks(min(y for _, y in every), max(y for _, y in every))

    def place(x: float, y: float) -> tuple[float, float]:
        height = (y - ys[0]) / (ys[-1] - ys[0])
        return round(_LEFT + (_RIGHT - _LEFT) * x / last, 1), round(
            _BOTTOM - (_BOTTOM - _TOP) * height, 1
        )

    return Chart(
        title,
        [
            Line(name, colour, [place(*point) for point in points])
            for colour, (name, points) in enumerate(thinned.items())
            if points
        ],
        [(place(x, ys[0])[0], f"{x:.4g}") for x in _ticks(0, last) if x <= last],
        [(place(0, y)[1], f"{y:.4g}") for y in ys],
    )


def _thinned(points: Points) -> Points:
    """Means of neighbours, which keep a spike in sight where skipping points could lose it."""
    stride = math.ceil(len(points) / _MOST_POINTS) or 1
    groups = (points[start : start + stride] for start in range(0, len(points), stride))
    return [(group[-1][0], sum(y for _, y in group) / len(group)) for group in groups]


def _ticks(low: float, high: float) -> list[float]:
    """About five round numbers that take in both ends."""
    least = max(high - low, 0.01 * abs(high), 1e-30) / 5
    power = 10 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    first = math.floor(low / step)
    return [number * step for number in range(first, max(math.ceil(high / step), first + 1) + 1)]
