"""Drawn scenes of circles, squares and triangles, which most built-in data sets are made of.

Runs resume on them, so a scene must never change. That is why it is drawn with whole numbers
alone, from foveal's own random keys, and not by an imaging library.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from foveal.data.stores.arrays import ImageArray
from foveal.rng import derive_each, uniforms

S = TypeVar("S")

SIDE = 96
KINDS = ("circle", "square", "triangle")
SPLITS = {"train": 600, "val": 60, "test": 20}

_COLOURS = ((225, 85, 65), (75, 130, 225), (205, 195, 70))
"""Each kind's, around which a shape's own varies."""
_JITTER, _TRIES, _DRAWS = 45, 12, 256


class Shape(NamedTuple):
    kind: int
    mask: NDArray[np.bool_]


class Scene(NamedTuple):
    pixels: NDArray[np.uint8]
    shapes: list[Shape]
    """No two overlap."""


def draw_splits(
    name: str,
    make: Callable[[ImageArray, list[Scene]], S],
    most: int = 5,
    radii: tuple[int, int] = (10, 22),
    sizes: Mapping[str, int] = SPLITS,
) -> dict[str, S]:
    """Draws each split's scenes, of up to `most` shapes, and has `make` give them targets."""
    splits, start = {}, 0
    for split, count in sizes.items():
        numbers = np.arange(start, start := start + count)
        draws = uniforms(derive_each(0, name, numbers), "scene", _DRAWS).tolist()
        scenes = [_scene(iter(row), most, radii) for row in draws]
        pixels = np.stack([scene.pixels for scene in scenes])
        splits[split] = make(ImageArray(name, pixels, numbers), scenes)
    return splits


def _scene(draws: Iterator[float], most: int, radii: tuple[int, int]) -> Scene:
    def between(low: int, high: int) -> int:
        return low + int(next(draws) * (high - low + 1))

    rows, columns = np.ogrid[:SIDE, :SIDE]
    top, bottom = (np.array([between(15, 85) for _ in "rgb"]) for _ in range(2))
    backdrop = top + (bottom - top) * rows // SIDE
    pixels = np.repeat(backdrop[:, None].astype(np.uint8), SIDE, 1)
    shapes, taken, wanted = list[Shape](), list[tuple[int, int, int]](), between(1, most)
    for _ in range(_TRIES):
        radius = between(*radii)
        x, y = (between(radius + 1, SIDE - radius - 2) for _ in "xy")
        if any((x - u) ** 2 + (y - v) ** 2 < (radius + r + 1) ** 2 for u, v, r in taken):
            continue
        kind, turn = between(0, len(KINDS) - 1), (between(-100, 100), between(1, 100))
        mask = _mask(KINDS[kind], columns - x, rows - y, radius, turn)
        pixels[mask] = [min(255, level + between(-_JITTER, _JITTER)) for level in _COLOURS[kind]]
        shapes.append(Shape(kind, mask))
        taken.append((x, y, radius))
        if len(shapes) == wanted:
            break
    return Scene(pixels, shapes)


def _mask(
    kind: str, x: NDArray[np.int64], y: NDArray[np.int64], radius: int, turn: tuple[int, int]
) -> NDArray[np.bool_]:
    """The shape inside a circle around x = y = 0, turned in the direction of a vector."""
    u, v = turn[0] * x + turn[1] * y, turn[0] * y - turn[1] * x
    reach = math.isqrt(radius**2 * (turn[0] ** 2 + turn[1] ** 2))
    inside: NDArray[np.bool_]
    if kind == "circle":
        inside = x * x + y * y < radius**2
    elif kind == "square":
        inside = abs(u) + abs(v) < reach
    else:  # 26 / 15 is nearly the root of 3.
        inside = (2 * v < reach) & (26 * abs(u) < 15 * (reach + v))
    return inside
