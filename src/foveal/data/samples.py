"""Labelled images, as a layout's reader finds them."""

import hashlib
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.data.images import Pixels, as_image, open_image

Indices = NDArray[np.int64]

_FILES_HASHED = 2000


def normal_name(name: str) -> str:
    """One spelling for names that look the same: macOS stores accents decomposed."""
    return unicodedata.normalize("NFC", name)


class Images(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def open(self, index: int) -> Image.Image:
        """The image in RGB; raises UnreadableImage."""

    @abstractmethod
    def name(self, index: int) -> str:
        """How to tell a person which image this is."""

    @abstractmethod
    def take(self, indices: Indices) -> Self: ...

    @abstractmethod
    def identities(self) -> list[bytes]:
        """A value per image that identical images share, wherever and however they are listed."""

    @abstractmethod
    def digest(self) -> bytes:
        """Changes with the images and their order, but not with their location."""


@dataclass(frozen=True)
class ImageFiles(Images):
    root: Path
    # An array, because a list of strings is copied into each worker as it is read.
    paths: NDArray[Any]

    @classmethod
    def of(cls, root: Path, paths: Sequence[str]) -> Self:
        encoded = [path.encode("utf-8", "surrogateescape") for path in paths]
        return cls(root, np.array(encoded, dtype=np.bytes_))

    def __len__(self) -> int:
        return len(self.paths)

    def open(self, index: int) -> Image.Image:
        return open_image(self._path(index))

    def name(self, index: int) -> str:
        return str(self._path(index))

    def take(self, indices: Indices) -> Self:
        return type(self)(self.root, self.paths[indices])

    def identities(self) -> list[bytes]:
        # Only files of equal size can be identical, so the others need not be read.
        sizes = [self._size(index) for index in range(len(self))]
        sharing = Counter(sizes)
        return [
            f"{size} ".encode() + (self._hash(index) if sharing[size] > 1 else b"")
            for index, size in enumerate(sizes)
        ]

    def digest(self) -> bytes:
        """Every name and size, and the bytes of enough files to stay quick on ImageNet."""
        digest = hashlib.sha256()
        stride = -(-len(self) // _FILES_HASHED)
        for index in range(len(self)):
            digest.update(f"{normal_name(self._relative(index))!a} {self._size(index)}".encode())
            if index % stride == 0:
                digest.update(self._hash(index))
        return digest.digest()

    def _relative(self, index: int) -> str:
        return bytes(self.paths[index]).decode("utf-8", "surrogateescape")

    def _path(self, index: int) -> Path:
        return self.root / self._relative(index)

    def _size(self, index: int) -> int:
        try:
            return self._path(index).stat().st_size
        except OSError:
            return 0  # The file is named as unreadable when its turn comes.

    def _hash(self, index: int) -> bytes:
        try:
            with self._path(index).open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
        except OSError:
            return b""


@dataclass(frozen=True)
class ImageArray(Images):
    origin: str
    pixels: Pixels
    """Of shape (count, height, width, 1 or 3)."""
    rows: Indices
    """Where each image stood in its file."""

    @classmethod
    def of(cls, origin: str, pixels: Pixels) -> Self:
        return cls(origin, pixels.reshape(*pixels.shape[:3], -1), np.arange(len(pixels)))

    def __len__(self) -> int:
        return len(self.pixels)

    def open(self, index: int) -> Image.Image:
        return as_image(self.pixels[index])

    def name(self, index: int) -> str:
        return f"{self.origin}#{self.rows[index]}"

    def take(self, indices: Indices) -> Self:
        return type(self)(self.origin, self.pixels[indices], self.rows[indices])

    def identities(self) -> list[bytes]:
        return [hashlib.sha256(image.tobytes()).digest() for image in self.pixels]

    def digest(self) -> bytes:
        return hashlib.sha256(np.ascontiguousarray(self.pixels).data).digest()


@dataclass(frozen=True)
class Samples:
    images: Images
    labels: Indices
    classes: tuple[str, ...]

    @classmethod
    def named(cls, images: Images, names: Sequence[str]) -> Self:
        """Samples whose classes are the names that occur."""
        number = {name: label for label, name in enumerate(sorted(set(names)))}
        return cls(images, np.array([number[name] for name in names], np.int64), tuple(number))

    @classmethod
    def unlabelled(cls, images: Images) -> Self:
        return cls(images, np.zeros(len(images), np.int64), ("images",))

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Indices) -> Self:
        return replace(self, images=self.images.take(indices), labels=self.labels[indices])

    @property
    def strata(self) -> Indices:
        """The groups that each give their share to a validation split."""
        return self.labels

    def counts(self) -> dict[str, int]:
        counts = np.bincount(self.labels, minlength=len(self.classes)).tolist()
        return dict(zip(self.classes, counts, strict=True))

    def matched_to(self, classes: Sequence[str]) -> Self:
        """Renumber by name to follow `classes`, leaving out the samples of any other class."""
        number = {name: label for label, name in enumerate(classes)}
        labels = np.array([number.get(name, -1) for name in self.classes], np.int64)[self.labels]
        known = np.flatnonzero(labels >= 0)
        return type(self)(self.images.take(known), labels[known], tuple(classes))

    def fingerprint(self) -> dict[str, Any]:
        digest = hashlib.sha256(self.images.digest() + self.labels.astype("<i8").tobytes())
        return {"count": len(self), "classes": self.counts(), "digest": digest.hexdigest()}
