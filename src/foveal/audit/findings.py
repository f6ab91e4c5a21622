"""Audits all of a data set's splits together, by one embedding for each image."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveal.audit.duplicates import CANDIDATES, find_copies, read_thumbnails
from foveal.audit.label_errors import doubt_labels
from foveal.audit.neighbours import nearest_neighbours
from foveal.data.samples import Samples
from foveal.data.stores.base import Indices

_LEAST_DEVIATIONS, _FEWEST_IMAGES, _ROWS_AT_ONCE = 3, 10, 1024
_NEIGHBOURS, _NORMAL_MAD = 5, 0.6745


class Entry(NamedTuple):
    """An image, and where it is."""

    split: str
    samples: Samples
    row: int

    @property
    def path(self) -> str:
        return self.samples.images.name(self.row)

    @property
    def label(self) -> str | None:
        return self.samples.label_of(self.row) if self.samples.labels_whole_images else None


class LabelError(NamedTuple):
    image: Entry
    suggested: str
    score: float


class NearDuplicates(NamedTuple):
    images: list[Entry]
    """The one to keep comes first: one with a sound label, and held out if there is such."""
    similarity: float

    @property
    def is_leak(self) -> bool:
        return len({each.split for each in self.images}) > 1


class Outlier(NamedTuple):
    image: Entry
    score: float


class Findings(NamedTuple):
    """Each list has the most suspicious first."""

    label_errors: list[LabelError]
    near_duplicates: list[NearDuplicates]
    outliers: list[Outlier]

    def as_json(self) -> dict[str, list[dict[str, Any]]]:
        return {
            "label_errors": [
                {"path": image.path, "label": image.label, "suggested": suggested, "score": score}
                for image, suggested, score in self.label_errors
            ],
            "near_duplicates": [
                {"paths": [each.path for each in images], "similarity": similarity}
                for images, similarity in self.near_duplicates
            ],
            "outliers": [{"path": image.path, "score": score} for image, score in self.outliers],
        }


def audit(splits: Mapping[str, Samples], embeddings: NDArray[np.floating]) -> Findings:
    """The splits hold readable images and number their classes alike.

    `embeddings` has a row for each of their samples, in order, and is standardised in place.
    """
    entries = [Entry(name, own, row) for name, own in splits.items() for row in range(len(own))]
    if len(entries) < 2:
        return Findings([], [], [])
    _standardize(embeddings)
    neighbours = nearest_neighbours(embeddings, CANDIDATES)
    thumbnails = np.concatenate([read_thumbnails(own.images) for own in splits.values()])
    errors = [*_label_errors(entries, splits, embeddings)]
    doubted = {each.image.path for each in errors}

    def worst_last(entry: Entry) -> tuple[bool, ...]:
        return entry.path in doubted, entry.split == "train", entry.split == "val"

    copies = [
        NearDuplicates(sorted((entries[n] for n in rows), key=worst_last), score)
        for rows, score in find_copies(thumbnails, neighbours)
    ]
    return Findings(errors, copies, [*_outliers(entries, embeddings, neighbours[:, :_NEIGHBOURS])])


def _standardize(embeddings: NDArray[np.floating]) -> None:
    few = embeddings[:: 1 + len(embeddings) // (4 * _ROWS_AT_ONCE)].astype(np.float32)
    mean, deviation = few.mean(0), few.std(0)
    # A channel that is nearly always dead must not outweigh the rest when it fires.
    deviation = np.maximum(deviation, 0.1 * deviation.mean() + 1e-6)
    for part in np.array_split(embeddings, 1 + len(embeddings) // _ROWS_AT_ONCE):
        part[:] = (part - mean) / deviation


def _label_errors(
    entries: Sequence[Entry], splits: Mapping[str, Samples], embeddings: NDArray[np.floating]
) -> Iterator[LabelError]:
    if not (first := entries[0].samples).labels_whole_images:
        return
    doubts = doubt_labels(embeddings, np.concatenate([own.targets for own in splits.values()]))
    suggestions = replace(first, targets=doubts.suggested)
    for at, (row, score) in enumerate(zip(doubts.rows, doubts.scores.tolist(), strict=True)):
        yield LabelError(entries[row], suggestions.label_of(at) or "", round(score, 6))


def _outliers(
    entries: Sequence[Entry], embeddings: NDArray[np.floating], neighbours: Indices
) -> Iterator[Outlier]:
    """By the distance to the neighbours, in robust standard deviations above the usual one."""
    if len(entries) < _FEWEST_IMAGES:
        return
    distances = np.zeros(len(entries))
    for rows in np.array_split(np.arange(len(entries)), 1 + len(entries) // _ROWS_AT_ONCE):
        steps = embeddings[neighbours[rows]] - embeddings[rows, None].astype(np.float32)
        distances[rows] = np.linalg.norm(steps, axis=2).mean(1)
    usual = np.median(distances)
    deviation = max(np.median(np.abs(distances - usual)) / _NORMAL_MAD, 0.05 * distances.mean())
    scores = (distances - usual) / max(deviation, 1e-6)
    for row in np.argsort(-scores, kind="stable")[: (scores > _LEAST_DEVIATIONS).sum()]:
        yield Outlier(entries[row], round(float(scores[row]), 2))
