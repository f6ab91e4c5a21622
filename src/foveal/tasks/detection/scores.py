"""COCO's average precision, in percent. A class without objects has NaN, and is in no mean."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from foveal.tasks.detection.data.samples import CLASS, SIZES
from foveal.tasks.detection.matching import CONFIDENCE, HIT, IGNORED, IOUS, RANGES

RECALLS = np.linspace(0, 1, 101)
_AT_75 = 5
_MOST_OF_A_CLASS = 100
"""COCO's average precision counts no more of an image's detections."""


class Ranking:
    """All detections of a set, the surest first. `totals` are those of `Detection.score`."""

    def __init__(self, totals: Mapping[str, Any]) -> None:
        detections = torch.cat(totals["detections"]).numpy()
        order = np.argsort(-detections[:, CONFIDENCE], kind="stable")
        self._confidences, self._labels = detections[order, CONFIDENCE], detections[order, CLASS]
        self._outcomes = torch.cat(totals["outcomes"]).numpy()[order]
        ranks = np.concatenate([_ranks(each[:, CLASS].numpy()) for each in totals["detections"]])
        self._is_counted = ranks[order] < _MOST_OF_A_CLASS
        self.objects: NDArray[np.float64] = totals["objects"].numpy()
        """How many are scored, for each range of area and each class."""

    def precisions(self, size: int = 0) -> NDArray[np.float64]:
        """At each of RECALLS, for each class and each of IOUS, in one of RANGES."""
        curves = np.full((self.objects.shape[1], len(IOUS), len(RECALLS)), np.nan)
        for label in np.flatnonzero(self.objects[size]):
            rows = self._rows[label][self._is_counted[self._rows[label]]]
            for level, outcomes in enumerate(self._outcomes[rows, size].T):
                hits = np.cumsum(outcomes[outcomes != IGNORED] == HIT)
                precision = hits / np.arange(1, len(hits) + 1)
                envelope = np.r_[np.maximum.accumulate(precision[::-1])[::-1], 0]
                recall = hits / self.objects[size, label]
                curves[label, level] = 100 * envelope[np.searchsorted(recall, RECALLS)]
        return curves

    def metrics(self) -> dict[str, float]:
        curves = self.precisions()
        return {
            "map": _mean(curves),
            "map50": _mean(curves[:, 0]),
            "map75": _mean(curves[:, _AT_75]),
        }

    def by_size(self) -> dict[str, float | None]:
        means = (_mean(self.precisions(size)) for size in range(1, len(RANGES)))
        return dict(zip(SIZES, map(_or_none, means), strict=True))

    def best_threshold(self) -> float | None:
        """That of the best F1 over all objects, at an IoU of 0.5. None if nothing was found."""
        counted = self._outcomes[:, 0, 0] != IGNORED
        hits, confidences = (
            np.cumsum(self._outcomes[counted, 0, 0] == HIT),
            self._confidences[counted],
        )
        if not hits.any():
            return None
        below = np.r_[confidences[1:], 0]
        f1 = 2 * hits / (np.arange(1, len(hits) + 1) + self.objects[0].sum())
        last = np.argmax(f1 * (below < confidences))  # No threshold parts equal confidences.
        return float(confidences[last] + below[last]) / 2

    def per_class(self, names: Sequence[str], threshold: float) -> list[dict[str, Any]]:
        """Those with objects. Precision and recall are at the threshold and an IoU of 0.5."""
        curves, classes = self.precisions(), []
        for label in np.flatnonzero(self.objects[0]).tolist():
            rows, objects = self._rows[label], int(self.objects[0, label])
            shown = self._outcomes[rows[self._confidences[rows] >= threshold], 0, 0]
            hits, counted = int((shown == HIT).sum()), int((shown != IGNORED).sum())
            classes.append(
                {
                    "name": names[label],
                    "objects": objects,
                    "ap": _mean(curves[label]),
                    "ap50": _mean(curves[label, 0]),
                    "ap75": _mean(curves[label, _AT_75]),
                    "precision": 100 * hits / counted if counted else None,
                    "recall": 100 * hits / objects,
                }
            )
        return classes

    @cached_property
    def _rows(self) -> list[NDArray[np.intp]]:
        """Of each class."""
        order = np.argsort(self._labels, kind="stable")
        return np.split(
            order, np.searchsorted(self._labels[order], range(1, self.objects.shape[1]))
        )


def class_table(classes: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    keys = ("ap", "ap50", "ap75", "precision", "recall")
    return [
        ["class", "objects", "AP", "at 0.5", "at 0.75", "precision", "recall"],
        *([c["name"], f"{c['objects']:,}", *(percent(c[key]) for key in keys)] for c in classes),
    ]


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def _ranks(labels: NDArray[np.float32]) -> NDArray[np.intp]:
    """How many of the same class come before each."""
    order, ranks = np.argsort(labels, kind="stable"), np.empty(len(labels), np.intp)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def _mean(values: NDArray[np.float64]) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else math.nan


def _or_none(value: float) -> float | None:
    return None if math.isnan(value) else value
