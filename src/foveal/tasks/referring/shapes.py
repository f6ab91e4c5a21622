"""Generated scenes of four shapes. Each has look-alikes, so only the words can decide."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image, ImageDraw

from foveal.data.builtin import write_images, write_table
from foveal.data.images.masks import Bitmap, Mask
from foveal.data.stores.base import Identities, Images, Indices
from foveal.rng import derive_each, uniforms
from foveal.tasks.referring.samples import Referent, ReferringSamples

SHAPES = "builtin:shapes"
_SCENES = {"train": range(800), "val": range(800, 825), "test": range(825, 925)}
_SIDE = 96
_COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 170, 60),
    "blue": (50, 80, 230),
    "yellow": (240, 220, 40),
    "purple": (160, 60, 200),
    "white": (245, 245, 245),
}
_CORNERS = {"circle": 48, "square": 4, "triangle": 3}
_PHRASES = ("the {thing}", "{thing}", "find the {thing}")
_PLACED_PHRASES = ("the {thing} {at} the {place}", "{place} {thing}", "the {place} {thing}")


class _Shape(NamedTuple):
    colour: str
    kind: str
    row: int
    column: int
    outline: tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class _ShapeMask(Mask):
    shape: _Shape

    def open(self) -> Bitmap:
        canvas = Image.new("L", (_SIDE, _SIDE))
        ImageDraw.Draw(canvas).polygon(self.shape.outline, 1)
        return np.asarray(canvas) > 0

    def digest(self) -> bytes:
        return np.array(self.shape.outline, "<f8").tobytes()


@dataclass(frozen=True)
class _Scenes(Images):
    numbers: Indices

    def __len__(self) -> int:
        return len(self.numbers)

    def open(self, index: int) -> Image.Image:
        number = int(self.numbers[index])
        grey = 20 + number * 37 % 90
        image = Image.new("RGB", (_SIDE, _SIDE), (grey, grey, grey))
        for shape in _scene(number):
            ImageDraw.Draw(image).polygon(shape.outline, _COLOURS[shape.colour])
        return image

    def name(self, index: int) -> str:
        return f"{SHAPES}#{self.numbers[index]}"

    def take(self, indices: Indices) -> Self:
        return type(self)(self.numbers[indices])

    def identities(self) -> Identities:
        return derive_each(0, "scene", self.numbers)

    def digest(self) -> bytes:
        return hashlib.sha256(self.numbers.astype("<i8").tobytes()).digest()


def read_shapes() -> dict[str, ReferringSamples]:
    return {
        split: ReferringSamples.of(
            _Scenes(np.repeat(numbers, 4)),
            [
                Referent(_ShapeMask(shape), _sentences(shape, scene), shape.kind)
                for scene in map(_scene, numbers)
                for shape in scene
            ],
        )
        for split, numbers in _SCENES.items()
    }


def write_split(samples: ReferringSamples, folder: Path, split: str) -> None:
    files, rows = write_images(samples, folder, f"{split}/images"), []
    (folder / split / "masks").mkdir()
    for number, (file, each) in enumerate(zip(files, samples.objects, strict=True)):
        Image.fromarray(each.mask.open()).save(folder / (mask := f"{split}/masks/{number:04}.png"))
        rows += [(file, sentence, mask) for sentence in each.sentences]
    write_table(folder / f"{split}.csv", ("image", "text", "mask"), rows)


def _scene(number: int) -> list[_Shape]:
    """Two colours and two kinds: all four pairs, or three of them and a twin of the first."""
    draws = iter(uniforms(derive_each(0, "scene", np.array([number])), "scene", 32)[0].tolist())
    colours, kinds = (sorted(names, key=lambda _: next(draws)) for names in (_COLOURS, _CORNERS))
    cells = sorted(range(4), key=lambda _: next(draws))
    looks = [(0, 0), (0, 1), (1, 0), (0, 0) if next(draws) < 0.5 else (1, 1)]
    shapes = []
    for (colour, kind), cell in zip(looks, cells, strict=True):
        row, column = divmod(cell, 2)
        radius, corners = 16 + 6 * next(draws), _CORNERS[kinds[kind]]
        x, y = (48 * at + radius + (47 - 2 * radius) * next(draws) for at in (column, row))
        angles = [math.pi * (2 * corner + 1) / corners for corner in range(corners)]
        outline = tuple(
            (round(x + radius * math.sin(a), 2), round(y + radius * math.cos(a), 2)) for a in angles
        )
        shapes.append(_Shape(colours[colour], kinds[kind], row, column, outline))
    return shapes


def _sentences(shape: _Shape, scene: list[_Shape]) -> tuple[str, ...]:
    thing = f"{shape.colour} {shape.kind}"
    twin = next((other for other in scene if other != shape and other[:2] == shape[:2]), None)
    if twin is None:
        return tuple(phrase.format(thing=thing) for phrase in _PHRASES)
    at, place = (
        ("on", ("left", "right")[shape.column])
        if twin.column != shape.column
        else ("at", ("top", "bottom")[shape.row])
    )
    return tuple(phrase.format(thing=thing, at=at, place=place) for phrase in _PLACED_PHRASES)
