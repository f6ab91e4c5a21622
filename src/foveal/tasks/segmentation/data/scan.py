"""Looks into every mask once, on several threads, and keeps the findings on disk."""

import hashlib
import json
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveal.data import disk_cache
from foveal.data.images.decode import SIDEWAYS, UnreadableImage
from foveal.data.images.lazy import measure
from foveal.data.progress import with_progress
from foveal.data.stores.files import ImageFiles
from foveal.tasks.segmentation.data.masks import Mask, Stored

_FORMAT = 2
_MOST_CODES = 512
_MOST_THREADS = 8
_JPEG_NOISE = 8


class Content(NamedTuple):
    """What one mask holds. The lists run in parallel."""

    size: Sequence[int] = (0, 0)
    """The upright image's width and height."""
    orientation: int = 1
    """The EXIF orientation that makes the mask upright."""
    codes: Sequence[int] = ()
    indices: Sequence[int] | None = None
    """Their places in the palette, if there is one."""
    pixels: Sequence[int] = ()
    inner: Sequence[int] = ()
    """How many of the pixels lie inside an even patch, as a blended edge's never do."""
    is_lossy: bool = False
    fault: Sequence[str] | None = None
    """The file at fault and the reason, if the pair cannot be used."""
    may_be_turned: bool = False
    """Whether EXIF turns the image in a way that the mask's size cannot confirm."""

    @property
    def is_complete(self) -> bool:
        """Of a mask with very many codes, only the commonest are listed."""
        return sum(self.pixels) == self.size[0] * self.size[1]

    def read_as(self, by_index: bool) -> Sequence[int]:
        return self.indices if by_index and self.indices is not None else self.codes


def scan(images: ImageFiles, masks: Sequence[Mask]) -> list[Content]:
    rows = map_masks("contents", images, masks, lambda at: _content(images, at, masks[at]))
    return [Content(*row) for row in rows]


def map_masks(
    question: str, images: ImageFiles, masks: Sequence[Mask], answer: Callable[[int], Any]
) -> list[Any]:
    """`answer` for each index, as JSON gives it back. It is asked again if a file has changed."""
    if not masks:
        return []
    subject = f"masks {_FORMAT} {question} {os.path.realpath(images.name(0))} {masks[0]}"
    stamp = hashlib.sha256()
    for at, mask in enumerate(masks):
        stamp.update(ascii((images.name(at), images.stamp(at), mask.stamp())).encode())
    if (known := disk_cache.recall(subject, stamp.hexdigest())) is None:
        pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1))
        # The decoder sets warnings aside too, which among threads it could not undo.
        with warnings.catch_warnings(action="ignore"), pool:
            answers = with_progress(
                pool.map(answer, range(len(masks))), "reading masks", len(masks)
            )
            known = json.dumps(list(answers)).encode()
        disk_cache.remember(subject, stamp.hexdigest(), known)
    return list(json.loads(known))


def _content(images: ImageFiles, index: int, mask: Mask) -> Content:
    try:
        size, orientation = measure(images, index)
        stored = mask.open(size)
    except UnreadableImage as error:
        return Content(fault=(str(error.args[0]), error.reason))
    height, width = stored.keys.shape
    may_be_turned = orientation != 1 and (orientation not in SIDEWAYS or width == height)
    if (width, height) == size:
        orientation = 1
    elif (height, width) != size or orientation not in SIDEWAYS:
        sizes = f"the mask is {width} x {height}, but {images.name(index)} is {size[0]} x {size[1]}"
        return Content(fault=(str(mask), sizes))
    starts, keys, lengths = stored.runs()
    keys, places = np.unique(keys, return_inverse=True)
    pixels = np.bincount(places, lengths).astype(np.int64)
    inner = np.bincount(places, np.add.reduceat(_is_inner(stored).ravel(), starts, dtype=np.int32))
    kept = np.argsort(-pixels, kind="stable")[:_MOST_CODES]
    return Content(
        size,
        orientation,
        stored.codes(keys[kept], by_index=False).tolist(),
        None if stored.palette is None else keys[kept].tolist(),
        pixels[kept].tolist(),
        inner[kept].astype(np.int64).tolist(),
        stored.is_lossy,
        may_be_turned=may_be_turned,
    )


def _is_inner(stored: Stored) -> NDArray[np.bool_]:
    """Which pixels are like their four neighbours."""

    def are_alike(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.bool_]:
        if not stored.is_lossy:
            return np.asarray(first == second)
        first, second = (each[..., None].view(np.uint8) for each in (first, second))
        return np.asarray(
            (np.maximum(first, second) - np.minimum(first, second)).max(2) <= _JPEG_NOISE
        )

    keys, is_inner = stored.keys, np.ones(stored.keys.shape, np.bool_)
    down, across = are_alike(keys[1:], keys[:-1]), are_alike(keys[:, 1:], keys[:, :-1])
    is_inner[1:] &= down
    is_inner[:-1] &= down
    is_inner[:, 1:] &= across
    is_inner[:, :-1] &= across
    return is_inner
