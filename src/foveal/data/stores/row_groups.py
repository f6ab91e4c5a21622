"""Reads a column of a Parquet row group without expanding the values that it repeats.

A row group's stated size counts a repeated value once, so a few kB can expand to any size.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from foveal.data.limits import require_size

_LARGEST_DICTIONARY = 2**31
"""Arrow's limit."""
_CHEAP_BYTES_PER_ROW = 2**14
_BATCH_BYTES = 2**26
_BATCH_ROWS = 2**18


@contextmanager
def open_parquet(path: Path, metadata: Any = None, encoded: Sequence[str] = ()) -> Iterator[Any]:
    """Opens a ParquetFile, in which the `encoded` fields are read as dictionary arrays."""
    from pyarrow import OSFile
    from pyarrow.parquet import ParquetFile

    # Given a name as text, Arrow requires it to be UTF-8.
    with OSFile(os.fsencode(path)) as file:
        yield ParquetFile(file, metadata=metadata, read_dictionary=encoded, pre_buffer=False)


class Lack(IntEnum):
    """Why a row gives no bytes."""

    ONLY_PATH = 1
    EMPTY = 2


Cell: TypeAlias = bytes | Lack


class RowGroup:
    """A row group's column of images, in memory."""

    def __init__(self, path: Path, group: int, column: str) -> None:
        with open_parquet(path) as opened:
            metadata = opened.metadata
        chunks = _chunks(metadata, group, column)
        encoded = [chunk.path_in_schema for chunk in chunks if _has_dictionary(chunk)]
        with open_parquet(path, metadata, encoded) as opened:
            # No threads: a loader worker inherits none of its parent's.
            self._column = opened.read_row_group(group, [column], use_threads=False).column(0)
        self.nbytes: int = self._column.nbytes
        self.span = max(map(_span, chunks), key=len, default=range(0))
        """The bytes of the file that it was read from."""

    def cell(self, row: int) -> Cell:
        value = self._column[row].as_py()
        fields = value if isinstance(value, dict) else {"bytes": value}
        if isinstance(content := fields.get("bytes"), bytes):
            return content
        return Lack.ONLY_PATH if fields.get("path") else Lack.EMPTY

    def distinct(self) -> Iterator[Cell]:
        """Each value that the file stores, once however many rows repeat it."""
        count = 0
        for row, number in enumerate(self.numbers):
            if number == count:
                count += 1
                yield self.cell(row)

    @cached_property
    def numbers(self) -> list[int]:
        """Each row's place among the distinct values."""
        from pyarrow import types

        numbers, seen = list[int](), dict[object, int]()
        for part, values in enumerate(self._column.chunks):
            if types.is_struct(values.type) and (at := values.type.get_field_index("bytes")) >= 0:
                values = values.flatten()[at]
            is_coded = types.is_dictionary(values.type)
            for code in values.indices.to_pylist() if is_coded else [None] * len(values):
                key = len(numbers) if code is None else (part, code)
                numbers.append(seen.setdefault(key, len(seen)))
        return numbers


def release_memory() -> None:
    """Arrow would keep the memory of the row groups that are gone."""
    from pyarrow import default_memory_pool

    default_memory_pool().release_unused()


def column_size(metadata: Any, group: int, column: str) -> int:
    return sum(chunk.total_uncompressed_size for chunk in _chunks(metadata, group, column))


def require_column_size(path: Path, metadata: Any, group: int, column: str, limit: int) -> None:
    """Refuses a column that would expand beyond the limit."""
    for chunk in _chunks(metadata, group, column):
        require_size(path, limit, chunk.total_uncompressed_size)
        could_exceed = chunk.num_values * chunk.total_uncompressed_size > limit
        # To measure ordinary images would be to read the whole data set at every start.
        is_cheap = chunk.total_compressed_size < chunk.num_values * _CHEAP_BYTES_PER_ROW
        if could_exceed and is_cheap:
            size = 0
            for part in _expanded_sizes(path, metadata, group, chunk):
                size += part
                require_size(path, limit, size)


def _chunks(metadata: Any, group: int, column: str) -> list[Any]:
    """The column's fields of bytes or text: itself, or those nested in it."""
    row_group = metadata.row_group(group)
    return [
        chunk
        for chunk in map(row_group.column, range(row_group.num_columns))
        if chunk.physical_type == "BYTE_ARRAY"
        and f"{chunk.path_in_schema}.".startswith(f"{column}.")
    ]


def _span(chunk: Any) -> range:
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    return range(start, start + chunk.total_compressed_size)


def _has_dictionary(chunk: Any) -> bool:
    """Whether the chunk has a dictionary that Arrow can keep as one."""
    return (
        any(name.endswith("DICTIONARY") for name in chunk.encodings)
        and not any(name.startswith("DELTA") for name in chunk.encodings)
        and chunk.total_uncompressed_size < _LARGEST_DICTIONARY
    )


def _expanded_sizes(path: Path, metadata: Any, group: int, chunk: Any) -> Iterator[int]:
    """The bytes in each batch of the chunk's values."""
    if _has_dictionary(chunk):
        encoded, rows = [chunk.path_in_schema], _BATCH_ROWS
    else:
        encoded, rows = [], max(1, _BATCH_BYTES // chunk.total_uncompressed_size)
    with open_parquet(path, metadata, encoded) as opened:
        for batch in opened.iter_batches(rows, [group], [chunk.path_in_schema], use_threads=False):
            yield _bytes_in(batch.column(0))


def _bytes_in(values: Any) -> int:
    from pyarrow import compute, types

    while types.is_nested(values.type):
        values = values.flatten()[0] if types.is_struct(values.type) else values.flatten()
    if not types.is_dictionary(values.type):
        return int(values.nbytes)
    lengths = compute.binary_length(values.dictionary).take(values.indices)
    return int(compute.sum(lengths, min_count=0).as_py())
