"""Labelled images, as a layout's reader finds them."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from foveal.data.stores.base import Images, Indices


@dataclass(frozen=True)
class Samples:
    images: Images
    labels: NDArray[Any]
    """Each image's class, or for several labels an image, a row with a flag for each class."""
    classes: tuple[str, ...]

    @classmethod
    def named(cls, images: Images, names: Sequence[str]) -> Self:
        """Samples whose classes are the names that occur."""
        number = {name: label for label, name in enumerate(sorted(set(names)))}
        return cls(images, np.array([number[name] for name in names], np.int64), tuple(number))

    @classmethod
    def tagged(cls, images: Images, tags: Sequence[Collection[str]]) -> Self:
        number = {name: label for label, name in enumerate(sorted({n for t in tags for n in t}))}
        flags = np.zeros((len(tags), len(number)), np.bool_)
        for row, names in zip(flags, tags, strict=True):
            row[[number[name] for name in names]] = True
        return cls(images, flags, tuple(number))

    @classmethod
    def unlabelled(cls, images: Images) -> Self:
        return cls(images, np.zeros(len(images), np.int64), ("images",))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_multi_label(self) -> bool:
        return self.labels.ndim == 2

    @property
    def strata(self) -> Indices:
        """The groups that each give their share to a validation split."""
        if not self.is_multi_label:
            return self.labels
        # Each image goes with its rarest label.
        rarest_first = np.argsort(self.labels.sum(0), kind="stable")
        return np.where(self.labels.any(1), self.labels[:, rarest_first].argmax(1), -1)

    def take(self, indices: Indices) -> Self:
        return replace(self, images=self.images.take(indices), labels=self.labels[indices])

    def label_of(self, index: int) -> str:
        label = self.labels[index]
        numbers = np.flatnonzero(label) if self.is_multi_label else [label]
        return ";".join(self.classes[number] for number in numbers)

    def counts(self) -> dict[str, int]:
        counts = (
            self.labels.sum(0)
            if self.is_multi_label
            else np.bincount(self.labels, minlength=len(self.classes))
        )
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def as_multi_label(self) -> Self:
        if self.is_multi_label:
            return self
        return replace(self, labels=self.labels[:, None] == np.arange(len(self.classes)))

    def matched_to(self, classes: Sequence[str]) -> Self:
        """Renumber by name to follow `classes`, leaving out the samples of any other class."""
        number = {name: label for label, name in enumerate(classes)}
        renumbered = np.array([number.get(name, -1) for name in self.classes], np.int64)
        if self.is_multi_label:
            flags = np.zeros((len(self), len(classes)), np.bool_)
            flags[:, renumbered[renumbered >= 0]] = self.labels[:, renumbered >= 0]
            return type(self)(self.images, flags, tuple(classes))
        labels = renumbered[self.labels]
        known = np.flatnonzero(labels >= 0)
        return type(self)(self.images.take(known), labels[known], tuple(classes))

    def fingerprint(self) -> dict[str, Any]:
        labels = np.packbits(self.labels) if self.is_multi_label else self.labels.astype("<i8")
        digest = hashlib.sha256(self.images.digest() + labels.tobytes())
        return {"count": len(self), "classes": self.counts(), "digest": digest.hexdigest()}
