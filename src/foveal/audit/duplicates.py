"""Finds images that are the same picture: resized, saved again or slightly cropped.

Neighbours only propose pairs. Their pixels decide, because an embedding puts two photos of one
kind of thing as close together as two copies of one photo.
"""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch.nn import functional

from foveal.audit.alignment import aligned_similarity
from foveal.audit.neighbours import nearest_neighbours
from foveal.data.images.decode import Pixels
from foveal.data.images.lazy import open_lazily
from foveal.data.progress import with_progress
from foveal.data.stores.base import Images, Indices
from foveal.data.transforms.geometry import resize_and_crop
from foveal.errors import InputError

SIDE = 32
CANDIDATES = 10
_LAYOUT_SIDE, _AT_ONCE = 8, 512
_LEAST_SIMILARITY, _BEYOND_DOUBT, _MOST_RATIO = 0.95, 0.999, 0.15


class Copies(NamedTuple):
    indices: Indices
    similarity: float
    """Of the closest pair among them."""


def read_thumbnails(images: Images) -> Pixels:
    """An image that cannot be read is black, and so resembles none."""
    thumbnails = np.zeros((len(images), SIDE, SIDE, 3), np.uint8)
    starts = range(0, len(images), _AT_ONCE // 8)
    # The reader sets warnings aside too, which among threads it could not undo.
    with (
        warnings.catch_warnings(action="ignore"),
        ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool,
    ):
        counts = pool.map(partial(_read_from, images, thumbnails), starts)
        sum(with_progress(counts, "looking for near-duplicates", len(images), size=int))
    return thumbnails


def find_copies(thumbnails: Pixels, neighbours: Indices | None = None) -> list[Copies]:
    """The sets of near-duplicates, the closest first. `neighbours` adds each image's candidates."""
    if len(thumbnails) < 2:
        return []
    pixels = torch.from_numpy(thumbnails).permute(0, 3, 1, 2)
    candidates = nearest_neighbours(_layouts(pixels), CANDIDATES)
    if neighbours is not None:
        candidates = np.hstack([candidates, neighbours])
    owners = np.arange(len(pixels)).repeat(candidates.shape[1])
    pairs, places = np.unique(
        np.sort(np.c_[owners, candidates.ravel()]), return_inverse=True, axis=0
    )
    parts = with_progress(
        torch.from_numpy(pairs).split(_AT_ONCE), "comparing pairs", len(pairs), len
    )
    scores = torch.cat(
        [aligned_similarity(pixels[p[:, 0]], pixels[p[:, 1]]) for p in parts]
    ).numpy()
    # Where many images look alike, as parts on a production line do, a copy must stand out from
    # the other candidates (the ratio test of Lowe, 2004).
    usual = np.quantile(scores[places].reshape(candidates.shape), 0.4, axis=1)
    least = (1 - _MOST_RATIO * (1 - usual[pairs].max(1))).clip(_LEAST_SIMILARITY, _BEYOND_DOUBT)
    return _connected(pairs[scores >= least], scores[scores >= least])


def _read_from(images: Images, thumbnails: Pixels, start: int) -> int:
    indices = range(start, min(start + _AT_ONCE // 8, len(images)))
    for index in indices:
        try:
            image = open_lazily(images, index)
            thumbnails[index] = resize_and_crop(image, (SIDE, SIDE), (0, 0, SIDE, SIDE), "bicubic")
        except InputError:
            continue
    return len(indices)


def _layouts(pixels: torch.Tensor) -> NDArray[np.float32]:
    """So coarse that a slight crop hardly moves anything."""
    coarse = partial(functional.interpolate, size=_LAYOUT_SIDE, mode="bilinear", antialias=True)
    rows = torch.cat([coarse(part.float()) for part in pixels.split(_AT_ONCE)]).flatten(1)
    return functional.normalize(rows - rows.mean(1, keepdim=True)).numpy()


def _connected(pairs: Indices, scores: NDArray[np.float32]) -> list[Copies]:
    if not len(pairs):
        return []
    members, ends = np.unique(pairs, return_inverse=True)
    graph = coo_array((scores, tuple(ends.reshape(-1, 2).T)), (len(members), len(members)))
    count, sets = connected_components(graph, directed=False)
    closest = np.zeros(count)
    np.maximum.at(closest, sets[graph.row], scores)
    found = np.split(members[np.argsort(sets, kind="stable")], np.bincount(sets).cumsum()[:-1])
    return [
        Copies(found[n], round(float(closest[n]), 4)) for n in np.argsort(-closest, kind="stable")
    ]
