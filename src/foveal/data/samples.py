"""Images and their targets, as a reader finds them."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.data.stores.base import Identities, Images, Indices, identities_of


class Groups(NamedTuple):
    """Images that belong together, such as a patient's, and must not lie in two splits."""

    source: str
    """Where they come from, such as "the column patient_id"."""
    ids: Identities
    """A hash of each image's group, or 0 if it has none."""
    is_given: bool
    """Whether the user named the source. Otherwise it is a guess."""

    @classmethod
    def of(cls, source: str, names: Sequence[str], is_given: bool) -> Self:
        ids = identities_of((n.encode("utf-8", "surrogatepass") for n in names), len(names))
        return cls(source, ids * np.array([*map(bool, names)], np.bool_), is_given)


@dataclass(frozen=True)
class Samples:
    """A task subclasses this to name its targets, count them or check them."""

    images: Images
    targets: NDArray[Any]
    """One row for each image. Targets of varying size, such as boxes, go in an array of objects."""
    groups: Groups | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def labels_whole_images(self) -> bool:
        """Whether a target is a class, flags or numbers that an image's embedding could predict."""
        return False

    @property
    def strata(self) -> Indices:
        """The groups that each give their share to a validation split."""
        return np.zeros(len(self), np.int64)

    def take(self, indices: Indices) -> Self:
        images, targets = self.images.take(indices), self.targets[indices]
        groups = self.groups and self.groups._replace(ids=self.groups.ids[indices])
        return replace(self, images=images, targets=targets, groups=groups)

    def in_groups(self, groups: Groups | None) -> Self:
        return replace(self, groups=groups)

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
    def labels_whole_images(self) -> bool:
        return len(self.classes) > 1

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
        number = {evenly_spaced(name): label for label, name in enumerate(classes)}
        number |= {name: label for label, name in enumerate(classes)}
        renumbered = np.array(
            [number.get(name, number.get(evenly_spaced(name), -1)) for name in self.classes],
            np.int64,
        )
        if self.is_multi_label:
            flags = np.zeros((len(self), len(classes)), np.bool_)
            for old in np.flatnonzero(renumbered >= 0):
                flags[:, renumbered[old]] |= self.labels[:, old]
            return replace(self, targets=flags, classes=tuple(classes))
        known = self.take(np.flatnonzero(renumbered[self.labels] >= 0))
        return replace(known, targets=renumbered[known.labels], classes=tuple(classes))

    def _target_bytes(self) -> bytes:
        return (
            np.packbits(self.labels) if self.is_multi_label else self.labels.astype("<i8")
        ).tobytes()


def evenly_spaced(name: str) -> str:
    """One spelling for names that differ only by the kind or number of spaces."""
    return " ".join(name.replace("\N{ZERO WIDTH SPACE}", " ").split())
