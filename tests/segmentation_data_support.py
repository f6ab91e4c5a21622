"""Writes small sets of images and masks, and reads them as a run does."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from foveal.data.reader import open_reader
from foveal.registry import get_spec

WIDTH, HEIGHT = 48, 32
BLACK, RED, GREEN, BLUE = (0, 0, 0), (255, 0, 0), (0, 176, 0), (0, 0, 255)
_random = np.random.default_rng(0)


def scene(number=0, classes=3):
    """Class numbers that no flip or transposition leaves alike, and that differ by `number`."""
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[4:20, 2 + number % 8 : 24] = 1
    mask[12:30, 30:44] = 2 if classes > 2 else 0
    return mask


def save(path, pixels, mode=None, palette=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(np.asarray(pixels))
    if palette is not None:
        image.putpalette(np.ravel(palette).tolist())
    (image.convert(mode) if mode else image).save(path, **options)


def photo(path, size=(WIDTH, HEIGHT), **options):
    save(path, _random.integers(0, 256, (*size[::-1], 3), np.uint8), **options)


def text(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")


def painted(mask, values):
    return np.array(values, np.uint8)[mask]


def write_set(masks, root="data", suffix=".png", **options):
    for number, mask in enumerate(masks):
        photo(f"{root}/images/{number:02}.jpg", np.shape(mask)[1::-1])
        save(f"{root}/masks/{number:02}{suffix}", mask, **options)


def write_scenes(values, count=4, **options):
    write_set([painted(scene(n, len(values)), values) for n in range(count)], **options)


def reader(layout=None, **options):
    fields = {f"segmentation.{name}": value for name, value in options.items()}
    return open_reader(get_spec("segmentation"), fields | {"layout": layout})


def read(data="data", **options):
    return reader(**options).splits(data)["train"]


def assert_masks(samples, expected):
    """The decoded masks are these, and the pixel counts are theirs."""
    masks = [samples.mask(index) for index in range(len(samples))]
    np.testing.assert_array_equal(masks, expected)
    assert {mask.dtype for mask in masks} == {np.dtype(np.uint8)}
    counts = [np.bincount(m.ravel(), minlength=255)[: len(samples.legend.names)] for m in masks]
    np.testing.assert_array_equal(samples.pixels, counts)


def scenes(count=4, classes=3):
    return [scene(number, classes) for number in range(count)]


def checked(cli, *flags, data="data"):
    """The result of `check --json`, with its problems as one text."""
    outcome = cli("check", data, "--json", *flags)
    assert outcome.status == 0, outcome.err
    found = json.loads(outcome.out)
    lines = (f"{Path(each['path']).as_posix()}: {each['reason']}" for each in found["problems"])
    return found | {"problems": "\n".join(lines), "notices": outcome.err}


def refusal(cli, *flags, data="data"):
    outcome = cli("check", data, *flags)
    assert outcome.status == 2, outcome.out
    return outcome.err
