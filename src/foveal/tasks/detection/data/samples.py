"""Images with a box around each object."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from foveal.data.names import folded
from foveal.data.samples import Samples, evenly_spaced
from foveal.data.stores.base import Indices

Objects: TypeAlias = NDArray[np.float64]
"""A row for each: x0, y0, x1 and y1 in the upright image's pixels, and the columns below."""
CLASS, KIND, AREA, COLUMNS = 4, 5, 6, 7

PLAIN, DIFFICULT, CROWD = 0, 1, 2
"""The kinds. Only a plain object is a hit or a miss."""

SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
"""COCO's ranges of area."""


@dataclass(frozen=True)
class DetectionSamples(Samples):
    """The targets are each image's `Objects`."""

    classes: Mapping[str, int]
    """In order, each with the id that the data gives it."""
    sizes: Indices
    """Each upright image's width and height."""

    @cached_property
    def objects(self) -> Objects:
        """Of all images."""
        return np.concatenate([np.zeros((0, COLUMNS)), *self.targets])

    @property
    def owners(self) -> Indices:
        """The image of each of `objects`."""
        return np.repeat(np.arange(len(self)), [*map(len, self.targets)])

    @property
    def strata(self) -> Indices:
        """Each image goes with its rarest class, so that validation has some of every class."""
        labels = self.objects[:, CLASS].astype(int)
        rarity = np.bincount(labels).argsort(kind="stable").argsort()
        rarest = np.full(len(self), len(self.classes))
        np.minimum.at(rarest, self.owners, rarity[labels])
        # A stratum of one image holds none out.
        return rarest if len(np.unique(rarest)) < len(self) else super().strata

    def take(self, indices: Indices) -> Self:
        return replace(super().take(indices), sizes=self.sizes[indices])

    def label_of(self, index: int) -> str | None:
        counts = self._count(self.targets[index])
        return ", ".join(f"{n} of {name}" for name, n in counts.items() if n) or "no object"

    def counts(self) -> dict[str, int]:
        """The objects of each class."""
        return self._count(self.objects)

    def counts_by_size(self) -> dict[str, dict[str, int]]:
        areas = self.objects[:, AREA]
        return {
            name: self._count(self.objects[(low <= areas) & (areas < high)])
            for name, (low, high) in SIZES.items()
        }

    def matched_to(self, classes: Mapping[str, int]) -> Self:
        """Renumbers by name to follow `classes`, and leaves out the objects of any other."""
        if [*classes.items()] == [*self.classes.items()]:
            return self
        numbers = np.array(places_of(self.classes, classes), np.int64)

        def renumbered(objects: Objects) -> Objects:
            objects = objects.copy()
            objects[:, CLASS] = numbers[objects[:, CLASS].astype(int)]
            return objects[objects[:, CLASS] >= 0]

        return replace(self, targets=ragged(map(renumbered, self.targets)), classes=classes)

    def _count(self, objects: Objects) -> dict[str, int]:
        counts = np.bincount(objects[:, CLASS].astype(int), minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def _target_bytes(self) -> bytes:
        rows = np.c_[self.objects, self.owners].astype("<f8")
        return hashlib.sha256(rows.tobytes() + ascii([*self.classes]).encode()).digest()


def places_of(names: Iterable[str], among: Iterable[str]) -> list[int]:
    """Each name's, or -1. Letter case and spacing count only where they must."""
    exact = {name: at for at, name in enumerate(among)}
    loose = {evenly_spaced(folded(name)): at for name, at in exact.items()}
    return [exact.get(name, loose.get(evenly_spaced(folded(name)), -1)) for name in names]


def ragged(arrays: Iterable[Objects]) -> NDArray[Any]:
    return np.fromiter(arrays, object)
