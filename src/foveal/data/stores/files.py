"""Images in files of their own."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from foveal.data.images.decode import read_file
from foveal.data.names import Names, normal_name
from foveal.data.progress import with_progress
from foveal.data.stamps import stamps_of
from foveal.data.stores.base import EncodedImages, Indices, Origin


@dataclass(frozen=True)
class ImageFiles(EncodedImages):
    root: Path
    paths: Names
    opened: set[str] | None = field(default=None, compare=False)
    """Collects the files that are read, for a survey."""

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
        if self.opened is not None:
            self.opened.add(self.name(index))
        return read_file(self.name(index))

    def take(self, indices: Indices) -> Self:
        return type(self)(self.root, self.paths.take(indices))

    @property
    def sizes(self) -> Indices:
        return self._stamps[:, 0]

    def origin(self) -> Origin:
        return Origin(str(self.root.absolute()), self._stamps, self.paths.arrays)

    @cached_property
    def _stamps(self) -> Indices:
        return stamps_of(self.paths, self.root)
