"""Looks through a data set for what would spoil a run."""

import hashlib
import os
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveal.data.config import Decoding
from foveal.data.groups import shared_groups
from foveal.data.images.decode import UnreadableImage
from foveal.data.problems import Problem, Problems
from foveal.data.progress import with_progress
from foveal.data.reader import Found, Reader, S
from foveal.data.samples import Samples
from foveal.data.stores.base import EncodedImages, Images, Indices
from foveal.errors import InputError

_SEEN = np.dtype([("width", np.int32), ("height", np.int32), ("hash", np.uint64)])
_CHUNK = 64
_QUICK_FILES = 5_000


class Checked(NamedTuple):
    images: dict[str, int]
    """The readable images of each split."""
    counts: dict[str, dict[str, int]]
    """The usable samples, by split and class."""
    sizes: dict[str, tuple[int, int]]
    """The smallest, the median and the largest image, by area."""
    problems: Problems
    usable: dict[str, Any]
    """Each split's readable samples."""


def check(found: Found[S], reader: Reader[S], decoding: Decoding | None = None) -> Checked:
    """Decode every image, so that a copy is known by its pixels in whatever format it is."""
    problems = Problems(found.problems)
    splits = {
        name: replace(samples, images=samples.images.with_decoding(decoding or Decoding()))
        for name, samples in found.splits.items()
    }
    seen = {name: _look(samples, problems) for name, samples in splits.items()}
    usable = {n: splits[n].take(np.flatnonzero(rows["width"])) for n, rows in seen.items()}
    _note_copies(splits, seen, problems)
    problems += shared_groups(splits)
    reader.check(usable, problems)
    every = np.concatenate([rows[rows["width"] > 0] for rows in seen.values()])
    order = np.argsort(every["width"].astype(np.int64) * every["height"])
    places = {"smallest": 0, "median": len(order) // 2, "largest": -1} if len(order) else {}
    return Checked(
        {n: len({*map(own.images.name, range(len(own)))}) for n, own in usable.items()},
        {name: {k: n for k, n in own.counts().items() if n} for name, own in usable.items()},
        {name: every[order[place]].tolist()[:2] for name, place in places.items()},
        Problems(dict.fromkeys(problems)),
        usable,
    )


def check_quickly(train: Images, val: Images | None) -> Problems:
    """What file sizes give away: empty files, and validation images that are also trained on."""
    problems = Problems()
    for images in (train, val):
        if isinstance(images, EncodedImages) and images.knows_sizes:
            for name in dict.fromkeys(map(images.name, np.flatnonzero(images.sizes == 0).tolist())):
                problems.note(name, "it is empty or missing")
    if isinstance(train, EncodedImages) and isinstance(val, EncodedImages):
        if not (train.knows_sizes and val.knows_sizes):
            return problems
        ours, theirs = (
            np.flatnonzero(np.isin(one.sizes, other.sizes) & (one.sizes > 0)).tolist()
            for one, other in ((train, val), (val, train))
        )
        if len(ours) + len(theirs) <= _QUICK_FILES:
            originals = {train.hash_of(index): index for index in ours}
            for index in theirs:
                if (original := originals.get(val.hash_of(index))) is not None:
                    problems.note(val.name(index), _leak("train", train.name(original)))
    return Problems(dict.fromkeys(problems))


def _look(samples: Samples, problems: Problems) -> NDArray[np.void]:
    seen = np.zeros(len(samples), _SEEN)
    threads = min(16, os.cpu_count() or 1)
    # The reader sets warnings aside too, which among threads it could not undo.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(threads) as pool:
        chunks = pool.map(partial(_look_from, samples, seen), range(0, len(samples), _CHUNK))
        found = with_progress(chain.from_iterable(chunks), "decoding images", len(samples))
        problems.extend(filter(None, found))
    return seen


def _look_from(samples: Samples, seen: NDArray[np.void], start: int) -> list[Problem | None]:
    indices = range(start, min(start + _CHUNK, len(samples)))
    return [_look_at(samples, seen, index) for index in indices]


def _look_at(samples: Samples, seen: NDArray[np.void], index: int) -> Problem | None:
    try:
        image = samples.inspect(index)
    except UnreadableImage as error:
        return Problem(str(error.args[0]), error.reason)
    except InputError as error:
        return Problem(samples.images.name(index), str(error).rstrip("."), is_fatal=True)
    digest = hashlib.sha256(image.tobytes())
    digest.update(str(image.size).encode())
    seen[index] = *image.size, int.from_bytes(digest.digest()[:8])
    return None


def _note_copies(
    splits: Mapping[str, Samples], seen: Mapping[str, NDArray[np.void]], problems: Problems
) -> None:
    names = sorted(splits, key=lambda name: name != "train")
    starts = np.cumsum([0, *(len(splits[name]) for name in names)])
    for copy, original in _copies(np.concatenate([seen[name]["hash"] for name in names])):
        (split, index), (first_split, first) = (
            (names[number], place - starts[number])
            for place in (copy, original)
            for number in [np.searchsorted(starts, place, "right") - 1]
        )
        own, other = splits[split], splits[first_split]
        path, other_path = own.images.name(index), other.images.name(first)
        if split != first_split:
            problems.note(path, _leak(first_split, other_path))
        if own.label_of(index) is None:
            continue
        if own.label_of(index) != other.label_of(first):
            labels = f"'{own.label_of(index)}' here, but '{other.label_of(first)}' as {other_path}"
            problems.note(path, f"the same image has two labels: {labels}")
        elif split == first_split:
            problems.note(path, f"it is a duplicate of {other_path}")


def _copies(hashes: NDArray[np.uint64]) -> Iterator[tuple[int, int]]:
    _, firsts, group = np.unique(hashes, return_index=True, return_inverse=True)
    originals: Indices = firsts[group]
    for place in np.flatnonzero((originals != np.arange(len(hashes))) & (hashes != 0)):
        yield int(place), int(originals[place])


def _leak(split: str, original: str) -> str:
    return f"the same image is in {split} too, as {original}, which makes the scores too high"
