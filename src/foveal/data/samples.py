"""Images and their targets, as a reader finds them."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.data.stores.base import Images, Indices


@dataclass(frozen=True)
class Samples:
    """A task subclasses this to name its targets, count them or check them."""

    images: Images
    targets: NDArray[Any]
    """One row for each image. Targets of varying size, such as boxes, go in an array of objects."""

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def strata(self) -> Indices:
        """The groups that each give their share to a validation split."""
        return np.zeros(len(self), np.int64)

    def take(self, indices: Indices) -> Self:
        return replace(self, images=self.images.take(indices), targets=self.targets[indices])

    def inspect(self, index: int) -> Image.Image:
        """Decode the image, and its target if that lies in a file. Raises if either is bad."""
        return self.images.open(index)

    def label_of(self, index: int) -> str | None:
        """The target as text, to compare duplicates by. None if samples may share an image."""
        return str(self.targets[index].tolist())

    def counts(self) -> dict[str, int]:
        return {"images": len(self)}

    def fingerprint(self) -> dict[str, Any]:
        """What data.json stores, so that a run refuses to resume on other data."""
        digest = hashlib.sha256(self.images.digest() + self._target_bytes())
        return {"count": len(self), "classes": self.counts(), "digest": digest.hexdigest()}

    def _target_bytes(self) -> bytes:
        if self.targets.dtype == object:
            return repr([np.asarray(row).tolist() for row in self.targets]).encode()
        return self.targets.astype(self.targets.dtype.newbyteorder("<")).tobytes()


@dataclass(frozen=True)
class LabelledSamples(Samples):
    """The targets are each image's class, or with several labels a row of one flag per class."""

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

    @property
    def labels(self) -> NDArray[Any]:
        return self.targets

    @property
    def is_multi_label(self) -> bool:
        return self.labels.ndim == 2

    @property
    def strata(self) -> Indices:
        if not self.is_multi_label:
            return self.labels
        # Each image goes with its rarest label.
        rarest_first = np.argsort(self.labels.sum(0), kind="stable")
        return np.where(self.labels.any(1), self.labels[:, rarest_first].argmax(1), -1)

    def label_of(self, index: int) -> str | None:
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
        return replace(self, targets=self.labels[:, None] == np.arange(len(self.classes)))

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

    def _target_bytes(self) -> bytes:
        return (
            np.packbits(self.labels) if self.is_multi_label else self.labels.astype("<i8")
        ).tobytes()
