"""Images in a column of Parquet files, as Hugging Face stores them."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from foveal.data import disk_cache
from foveal.data.images.decode import UnreadableImage
from foveal.data.names import Names
from foveal.data.progress import with_progress
from foveal.data.stamps import stamps_of
from foveal.data.stores.base import EncodedImages, Indices, Origin
from foveal.data.stores.parquet_index import RowGroupIndex
from foveal.data.stores.row_groups import Cell, Lack, RowGroup, release_memory
from foveal.data.threads import in_threads
from foveal.errors import RunError, first_line

log = logging.getLogger(__name__)

PATHS_ADVICE = "Store the images' bytes in it, or save it as CSV to have the paths followed"
_REASONS = {
    Lack.ONLY_PATH: f"the Parquet file holds its path, not its bytes. {PATHS_ADVICE}",
    Lack.EMPTY: "its row holds no image's bytes",
}
_INDEXED_BYTES = 2**26
"""A smaller column is simply held in memory."""
_KEPT_BYTES = 2**28
_BYTES_IN_THREADS, _MOST_THREADS = 2**28, 8


@dataclass
class _Held:
    """The row groups in this process's memory."""

    groups: dict[tuple[int, int], RowGroup] = field(default_factory=dict)
    can_index: bool = True

    def __reduce__(self) -> tuple[Any, ...]:
        return _Held, ({}, self.can_index)


@dataclass(frozen=True)
class ParquetImages(EncodedImages):
    files: tuple[Path, ...]
    column: str
    places: Indices
    """For each image: its file, its row group, its row in that, and its row in the file."""
    group_sizes: Indices
    """The bytes of the column in each row group of each file, when decompressed."""
    _held: _Held = field(default_factory=_Held, compare=False)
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

    @property
    def sizes(self) -> Indices:
        return self._measured[0]

    def hashes(self, indices: Indices) -> Iterator[bytes]:
        return (self._measured[1][index] for index in indices.tolist())

    def origin(self) -> Origin:
        stamps = stamps_of(Names.of(map(str, self.files)))
        return Origin(f"{self.files[0].absolute()} {self.column}", stamps, [self.places])

    def digest(self) -> bytes:
        """A file's footer, at its end, holds the size of every part of it."""
        digest = hashlib.sha256(self.places.astype("<i8").tobytes())
        for end in in_threads(_end_of, self.files):
            digest.update(end)
        return digest.digest()

    def content(self, index: int) -> bytes:
        file, group, row, _ = self.places[index].tolist()
        try:
            cell = self._cell(file, group, row)
        except (OSError, ValueError) as error:
            raise UnreadableImage(self.name(index), first_line(error)) from error
        if isinstance(cell, Lack):
            raise UnreadableImage(self.name(index), _REASONS[cell])
        return cell

    def prepare(self, start: float = 0) -> None:
        """Indexes the row groups, so that no loader worker has to read a whole one."""

        def index(file: int, group: int, _: Indices) -> None:
            if not (own := self._index(file, group)).renew() and self._held.can_index:
                self._write(own, self._read(file, group))

        if self._is_large:
            self._each_group(index, "indexing Parquet", start)
            if not self._held.can_index:
                cache = disk_cache.cache_folder()
                log.warning(
                    f"The index of {self.files[0].parent} does not fit in {cache}, "
                    "or cannot be written there. Without it each image costs a whole row group, "
                    "which is slow. Set FOVEAL_CACHE to a folder with room."
                )

    def _is_worth_keeping(self) -> bool:
        return len(self) >= disk_cache.MANY or self._is_large

    @cached_property
    def _is_large(self) -> bool:
        return bool(self.group_sizes.sum() > _INDEXED_BYTES)

    @cached_property
    def _measured(self) -> tuple[Indices, list[bytes]]:
        """Each image's size and hash, from one pass that leaves the index too."""
        sizes, hashes = np.zeros(len(self), np.int64), [b""] * len(self)

        def measure(file: int, group: int, members: Indices) -> None:
            index, values = self._index(file, group), self._read(file, group)
            cells = (cell if isinstance(cell, bytes) else None for cell in values.distinct())
            found = [(0, b"") if c is None else (len(c), hashlib.sha256(c).digest()) for c in cells]
            for at, row in zip(members.tolist(), self.places[members, 2].tolist(), strict=True):
                sizes[at], hashes[at] = found[values.numbers[row]]
            if self._is_large and self._held.can_index and not index.renew():
                self._write(index, values)

        self._each_group(measure, "hashing images")
        return sizes, hashes

    def _each_group(
        self, work: Callable[[int, int, Indices], None], activity: str, start: float = 0
    ) -> None:
        """Gives `work` each row group that holds any of the images, and their indices."""

        def attempt(members: Indices) -> int:
            file, group = self.places[members[0], :2].tolist()
            with suppress(OSError, ValueError):  # It is reported when its images are loaded.
                work(file, group, members)
            return len(members)

        keys = self.places[:, 0] << 32 | self.places[:, 1]
        order = np.argsort(keys, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(self) else []
        first = int(start * len(groups))
        threads = _BYTES_IN_THREADS // int(self.group_sizes.max(initial=1))
        threads = max(1, min(threads, _MOST_THREADS))
        counts = in_threads(attempt, groups[first:] + groups[:first], threads, always=True)
        sum(with_progress(counts, activity, len(self), int))
        release_memory()

    def _cell(self, file: int, group: int, row: int) -> Cell:
        held = self._held.groups
        if (values := held.get((file, group))) is not None:
            return values.cell(row)
        index = self._index(file, group) if self._is_large else None
        if index and (cell := index.read(row)) is not None:
            return cell
        values = self._read(file, group)
        if not (index and self._held.can_index and self._write(index, values)):
            with suppress(KeyError):  # Another thread has emptied it.
                if (len(held) + 1) * values.nbytes > _KEPT_BYTES:
                    held.popitem()
            held[file, group] = values
        cell = values.cell(row)
        del values
        release_memory()
        return cell

    def _index(self, file: int, group: int) -> RowGroupIndex:
        return RowGroupIndex(self.files[file], self.column, group)

    def _write(self, index: RowGroupIndex, values: RowGroup) -> bool:
        is_written = index.write(values.distinct(), values.numbers, values.span)
        self._held.can_index &= is_written
        return is_written

    def _read(self, file: int, group: int) -> RowGroup:
        try:
            return RowGroup(self.files[file], group, self.column)
        except MemoryError as error:
            raise RunError(
                f"Out of memory while reading a row group of {self.files[file]}. Write the file "
                "with smaller row groups, or use fewer --workers."
            ) from error


def _end_of(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2**20))
        return file.read()
