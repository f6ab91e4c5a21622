"""Images in a column of Parquet files, as Hugging Face stores them."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from foveal.data.images.decode import UnreadableImage
from foveal.data.progress import with_progress
from foveal.data.stores.base import EncodedImages, Indices
from foveal.data.stores.row_groups import read_column
from foveal.errors import RunError, first_line

PATHS_ADVICE = "Store the images' bytes in it, or save it as CSV to have the paths followed"
_KEPT_BYTES = 2**30


@dataclass(frozen=True)
class ParquetImages(EncodedImages):
    files: tuple[Path, ...]
    column: str
    places: Indices
    """For each image: its file, its row group, its row in that, and its row in the file."""
    # A row can only be read with its whole group, so groups are kept.
    _groups: dict[tuple[int, int], Any] = field(default_factory=dict, compare=False)
    knows_sizes = False

    def __len__(self) -> int:
        return len(self.places)

    def name(self, index: int) -> str:
        return f"{self.file(index)}#{self.places[index, 3]}"

    def relative_name(self, index: int) -> str:
        return f"{self.places[index, 0]}#{self.places[index, 3]}"

    def file(self, index: int) -> str:
        return str(self.files[self.places[index, 0]])

    def take(self, indices: Indices) -> Self:
        return replace(self, places=self.places[indices])

    @cached_property
    def sizes(self) -> Indices:
        def size(index: int) -> int:
            try:
                return len(self.content(index))
            except UnreadableImage:
                return 0

        indices = with_progress(range(len(self)), "reading image sizes", len(self))
        return np.fromiter(map(size, indices), np.int64, len(self))

    def digest(self) -> bytes:
        """A file's footer, at its end, holds the size of every part of it."""
        digest = hashlib.sha256(self.places.astype("<i8").tobytes())
        for path in self.files:
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - 2**20))
                digest.update(file.read())
        return digest.digest()

    def content(self, index: int) -> bytes:
        file, group, row, _ = self.places[index].tolist()
        try:
            cell = self._group(file, group)[row].as_py()
        except (OSError, ValueError) as error:
            raise UnreadableImage(self.name(index), first_line(error)) from error
        except MemoryError as error:
            raise RunError(
                f"Out of memory while reading a row group of {self.file(index)}. Write the file "
                "with smaller row groups, or use fewer --workers."
            ) from error
        fields = cell if isinstance(cell, dict) else {"bytes": cell}
        if isinstance(content := fields.get("bytes"), bytes):
            return content
        if fields.get("path"):
            reason = f"the Parquet file holds its path, not its bytes. {PATHS_ADVICE}"
            raise UnreadableImage(self.name(index), reason)
        raise UnreadableImage(self.name(index), "its row holds no image's bytes")

    def _group(self, file: int, group: int) -> Any:
        column = self._groups.get((file, group))
        if column is None:
            column = read_column(self.files[file], group, self.column)
            if (len(self._groups) + 1) * column.nbytes > _KEPT_BYTES and self._groups:
                self._groups.popitem()
            self._groups[file, group] = column
        return column
