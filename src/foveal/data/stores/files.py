"""Images in files of their own."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from foveal.data import disk_cache
from foveal.data.images.decode import read_file
from foveal.data.names import Names, normal_name
from foveal.data.progress import with_progress
from foveal.data.stores.base import EncodedImages, Identities, Indices, stamp_of

_MANY = 10_000


@dataclass(frozen=True)
class ImageFiles(EncodedImages):
    root: Path
    paths: Names

    @classmethod
    def of(cls, root: Path, paths: Iterable[str]) -> Self:
        return cls(root, Names.of(with_progress(paths, "finding images")))

    def __len__(self) -> int:
        return len(self.paths)

    def name(self, index: int) -> str:
        return str(self.root / self.paths[index])

    def relative_name(self, index: int) -> str:
        return normal_name(self.paths[index])

    def file(self, index: int) -> str:
        return self.name(index)

    def content(self, index: int) -> bytes:
        return read_file(self.name(index))

    def take(self, indices: Indices) -> Self:
        return type(self)(self.root, self.paths.take(indices))

    @property
    def sizes(self) -> Indices:
        return self._stamps[:, 0]

    def identities(self) -> Identities:
        """Caches the hashes on disk for large data sets, where most files must be read."""
        if len(self) < _MANY:
            return super().identities()
        subject = f"identities {self.root.resolve()} {len(self)}"
        stamp = hashlib.sha256(self._stamps.data).hexdigest()
        if (known := disk_cache.recall(subject, stamp)) is not None:
            return np.frombuffer(known, np.uint64)
        identities = super().identities()
        disk_cache.remember(subject, stamp, identities.tobytes())
        return identities

    @cached_property
    def _stamps(self) -> Indices:
        root = os.path.join(self.root, "")  # noqa: PTH118
        paths = with_progress(self.paths, "reading file sizes", len(self))
        found = (stamp_of(path if os.path.isabs(path) else root + path) for path in paths)  # noqa: PTH117
        return np.fromiter(found, np.dtype((np.int64, 3)), len(self))
